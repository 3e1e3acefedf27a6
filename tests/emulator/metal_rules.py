"""Metal's rules that can be checked without Apple's compiler. The emulator applies them to every
kernel variant and every launch that the tests make."""

MAX_BUFFERS = 31
MAX_THREADGROUP_BYTES = 32 * 1024
MAX_THREADS = 256


def check_variant(source, buffers, threadgroup_bytes):
    assert len(buffers) <= MAX_BUFFERS, f"{len(buffers)} buffers"
    assert threadgroup_bytes <= MAX_THREADGROUP_BYTES, f"{threadgroup_bytes} threadgroup bytes"


def check_launch(grid, threadgroup):
    threads = threadgroup[0]
    assert threadgroup[1:] == (1, 1) and threads % 32 == 0, f"threadgroup {threadgroup}"
    assert threads <= MAX_THREADS, f"{threads} threads in a threadgroup"
    assert grid[0] % threads == 0, f"grid {grid} is not whole threadgroups"
    assert all(0 < n < 2**31 for n in grid) and max(grid[1:]) < 2**16, f"grid {grid}"
