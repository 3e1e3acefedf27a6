"""`kvcache disk`: what a folder of the disk tier holds, and a way to delete it."""

import argparse
import os
import sqlite3
import time
from contextlib import closing

from ..disk.folder import Folder
from ..disk.index import is_damage, is_full
from ..disk.progress import ProgressBar
from ..disk.tier import folder_path
from ..errors import CacheFileError
from ..spec.arguments import show_bytes

HELP = "list the prompts that a --disk folder holds, by model, or clear them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the one that was given as --disk")
    parser.add_argument("--clear", action="store_true", help="delete what is listed")
    parser.add_argument("--model", help="only the models whose listed name starts with this")


def run(args: argparse.Namespace, rest: list[str]) -> int:
    root = folder_path(args.folder)
    if not os.path.isdir(root):
        raise FileNotFoundError(f"There is no folder {root}.")
    with closing(Folder(root)) as folder:
        if not os.path.isdir(folder.path):
            if os.path.basename(root) == os.path.basename(folder.path):
                raise ValueError(f"Name the --disk folder itself: {os.path.dirname(root)}")
            print(f"{root} holds no prompts.")
            return 0
        try:
            _run_mending(folder, args.model, args.clear)
        except sqlite3.Error as error:
            raise CacheFileError(f"Cannot use the index in {folder.path}: {error}.") from None
    return 0


def _run_mending(folder: Folder, model: str | None, clear: bool) -> None:
    try:
        _run(folder, model, clear, writable=clear or os.access(folder.path, os.W_OK))
    except (OSError, sqlite3.Error) as error:
        if is_damage(error):
            folder.discard_index()
        elif not is_full(error):
            raise
        elif clear:
            n_bytes = folder.unlink(lambda label: label.model.startswith(model or ""))
            print(f"Deleted {show_bytes(n_bytes)}.")
            return _run(folder, None, clear=False, writable=n_bytes > 0)
        _run(folder, model, clear, writable=is_damage(error))


def _run(folder: Folder, model: str | None, clear: bool, writable: bool) -> None:
    index = (None if writable else folder.existing_index()) or folder.index()
    every = index.models()
    models = [row for row in every if row[0].startswith(model or "")]
    if model is not None and not models:
        names = ", ".join(row[0] for row in every) or "none"
        raise ValueError(f"No model's name in {folder.root} starts with {model!r}. It has {names}.")
    width = max((len(row[0]) for row in models), default=0) + 1
    if models:
        print(f"{'model':{max(width, 6)}} {'files':>8} {'size':>11}  last used")
    for name, n_files, size, used in models:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(used))
        print(f"{name:{max(width, 6)}} {n_files:8,} {show_bytes(size):>11}  {when}")
    if clear:
        total, before = sum(row[2] for row in models), index.size()
        with closing(ProgressBar("Deleting", total)) as progress:
            folder.on_progress = lambda: progress.reached(min(before - index.size(), total))
            for row in models:
                folder.remove(index.names(row[0]))
        print(f"Deleted {show_bytes(total)}.")
    print(f"{folder.root} holds {show_bytes(index.size())} of {show_bytes(folder.budget(index))}.")
    if strangers := folder.strangers(index):
        print(
            f"{len(strangers):,} other files in {folder.path}, such as {min(strangers)!r}, are not "
            "known to be kvcache's. They are neither counted nor deleted."
        )
