"""Turn the files in metal_src/ into the header and body that MLX wants."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A checkout keeps the kernels beside the package, and a wheel inside it.
FOLDER = next(
    (path for path in [_PACKAGE.parent / "metal_src"] if (path / "attend.metal").exists()),
    _PACKAGE / "metal_src",
)

_BODY = "KERNEL_BODY {"
_INCLUDE = re.compile(r'#include "(.+)"')
_CONDITION = re.compile(r"#if (!?)(KV_\w+)")


@cache
def _lines(name: str, cuda: bool) -> list[str]:
    """On CUDA, a file in cuda/ stands in for the one of its name."""
    paths = (FOLDER / folder / name for folder in (*["cuda"] * cuda, "include", "."))
    text = re.sub(r"//.*", "", next(filter(Path.exists, paths)).read_text(encoding="utf-8"))
    return [line.strip() for line in text.splitlines() if line.strip() not in ("", "#pragma once")]


def _expand(name: str, defines: Mapping[str, object], cuda: bool, seen: set[str]) -> list[str]:
    """A file with its includes pasted in and its `#if KV_...` branches chosen.

    MLX copies a kernel's whole text at every launch, so what is left out is time saved.
    """
    if name in seen:
        return []
    seen.add(name)
    out: list[str] = []
    branches: list[bool | None] = []  # None for a condition that is left to the compiler
    for line in _lines(name, cuda):
        if condition := _CONDITION.fullmatch(line):
            branches.append(bool(defines.get(condition[2])) != bool(condition[1]))
            continue
        if line.startswith("#if"):
            branches.append(None)
        elif line == "#else" and branches[-1] is not None:
            branches[-1] = not branches[-1]
            continue
        elif line == "#endif" and branches.pop() is not None:
            continue
        if False not in branches:
            include = _INCLUDE.fullmatch(line)
            out += _expand(include[1], defines, cuda, seen) if include else [line]
    return out


def assemble(kernel: str, defines: Mapping[str, object], cuda: bool) -> tuple[str, str]:
    """The header and the body of one variant of a kernel."""
    seen: set[str] = set()
    lines = [
        f"#define {name} {value}" for name, value in defines.items() if not isinstance(value, bool)
    ]
    if cuda:
        lines += _expand("prelude.h", defines, cuda, seen)
    lines += _expand(f"{kernel}.metal", defines, cuda, seen)
    opening = lines.index(_BODY)
    return "\n".join(lines[:opening]) + "\n", "\n".join(lines[opening + 1 : -1])
