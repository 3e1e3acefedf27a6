"""Raise KeyboardInterrupt at every line of the package that runs under an attached model.

The test suite does so for the adapter's own lines. This takes in the core's too, on `ops` and on
the kernels or their emulator, for a hybrid, a sliding and a purely recurrent model.
"""

import gc
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import emulator
from lm_interrupts import interrupt_actions
from lm_support import small
from support import assert_no_page_is_lost

import kvcache.lm
import kvcache.targets


class Lines(set[tuple[str, int]]):
    """MLX drops a launch whose ticket was not kept, but the emulator has run it, and objects."""

    def __contains__(self, place: Any) -> bool:
        in_a_launch = emulator.USABLE and place[0].endswith("launcher.py")
        return in_a_launch or super().__contains__(place)


def main() -> None:
    kernels = [name for name in ("metal", "cuda") if kvcache.targets.available(name)]
    if not kernels and emulator.USABLE:
        emulator.install()
        kernels = ["metal"]
    seen = Lines()
    for target in ("ops", *kernels):
        for name in ("lfm2", "gemma3_text", "mamba2"):
            for max_bytes in ("1MB", None):
                model = small(name)
                report = kvcache.lm.attach(model, target=target, max_bytes=max_bytes, rollback=24)
                n_interrupts = interrupt_actions(model, seen)
                gc.collect()
                if report.pool is not None:
                    assert_no_page_is_lost(report.pool)
                print(f"{target}, {name}, max_bytes={max_bytes}: {n_interrupts} more", flush=True)
    print(f"Every cache was right after interrupts at {len(seen):,} lines.")


if __name__ == "__main__":
    main()
