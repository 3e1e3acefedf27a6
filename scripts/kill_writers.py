"""Kill a process at seeded random moments while it writes to a disk folder.

    python scripts/kill_writers.py --kills 200

After each kill a new pool must start, every prefix that it finds must hold the right bits, and the
folder must be within its budget. A second writer runs all the while, in the same folder.
"""

import argparse
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from disk_support import files, new_pool, reused, size_of, text, turn

BUDGET, N_CHATS = 3_000_000, 12
SHAPES = "global", "everything", "sliding"
_SYSTEM = text(10**6, 300)


def chat(number: int) -> list[int]:
    return _SYSTEM + text(number, 500)


def write_forever(folder: str, seed: int, pause: float) -> None:
    rng = random.Random(seed)
    pool = new_pool(folder, SHAPES[seed % len(SHAPES)], disk_bytes=BUDGET, max_bytes=2**21)
    for number in count():
        tokens = chat(rng.randrange(N_CHATS))[: rng.choice([400, 600, 800])]
        turn(pool, tokens[:-30], tokens[-30:], checked=False)
        if not number:
            print(flush=True)
        pool.flush()
        time.sleep(pause)


def _writer(folder: str, seed: int, pause: float = 0) -> subprocess.Popen[bytes]:
    command = [sys.executable, __file__, "--write", folder, str(seed), str(pause)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def _unfinished(folder: str) -> int:
    """Files that were begun and never published."""
    from kvcache.disk.folder import Folder

    index = Folder(folder).existing_index()
    whole = {name for name, whole in index.names().items() if whole}
    index.close()
    return sum(path.name not in whole for path in Path(folder).glob("*/*.safetensors"))


def kill_once(folder: str, seed: int) -> Counter[str]:
    rng, shape = random.Random(seed), SHAPES[seed % len(SHAPES)]
    with _writer(folder, seed) as writer:
        assert writer.stdout.readline(), "The writer did not start."
        time.sleep(rng.uniform(0, 0.15))
        assert writer.poll() is None, "The writer ended by itself."
        writer.kill()
    seen = Counter(unfinished=_unfinished(folder))
    with new_pool(folder, shape) as pool:
        for number in rng.sample(range(N_CHATS), 6):
            seen["hits"] += reused(pool, chat(number)) > 0
    seen["tokens"] += pool.stats()["disk_reused_tokens"]
    assert size_of(folder) <= BUDGET, f"The folder holds {size_of(folder):,} bytes."
    return seen


def run(folder: str, n_kills: int, first_seed: int = 0) -> Counter[str]:
    seen: Counter[str] = Counter()
    with _writer(folder, 10**6, pause=0.2) as other:
        try:
            for seed in tqdm(range(first_seed, first_seed + n_kills), disable=None):
                seen += kill_once(folder, seed)
            assert other.poll() is None, "The second writer ended."
        finally:
            other.kill()
    assert new_pool(folder).close() and not _unfinished(folder) and files(folder)
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.basicConfig()
    if args.write:
        write_forever(args.write[0], int(args.write[1]), float(args.write[2]))
    with tempfile.TemporaryDirectory() as place:
        seen = run(place, args.kills, args.seed)
    print(
        f"{args.kills} kills left {seen['unfinished']} unfinished files. All {seen['hits']:,} hits "
        f"after them were right, with {seen['tokens']:,} tokens from disk."
    )
