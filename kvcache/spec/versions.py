"""The oldest and the newest release of each dependency that the tests have run on."""

import re
from functools import cache

TESTED = {"mlx": ("0.32.2", "0.32.5"), "mlx-lm": ("0.32.0", "0.32.2")}


@cache
def is_tested(package: str, version: str) -> bool:
    """A build from source, such as 0.32.4.dev20260101, is no release and so was never tested."""
    if not re.fullmatch(r"\d+(\.\d+)*", version):
        return False
    oldest, newest, installed = (list(map(int, v.split("."))) for v in (*TESTED[package], version))
    return oldest <= installed <= newest
