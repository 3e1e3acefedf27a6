"""The disk tier of a pool. docs/pool.md describes it, and docs/file-format.md its files.

tier         setting up, flushing, clearing and closing
prefetch     getting a prompt ready, on the caller's thread or on others
search       what memory and disk have of a sequence together
restore      from files into a pool
backlog      what released sequences still have to write, and when
writer       the thread that writes it
copies       between a pool's blocks and flat bytes
folder       the files, within a budget that processes share
index        where to find them
file_format  one file
"""
