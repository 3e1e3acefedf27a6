"""Turn the files in metal_src/ into the header and body that MLX wants."""

import hashlib
import re
import tempfile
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
_CUDA_STAND_INS = {"tile.h": "cuda_tile.h"}
_INCLUDE = re.compile(r'#include "(.+)"')
_ASKS_FOR_PARAMETER = re.compile(r"\w+_(?:shape|strides|ndim)\b")
_CONDITION = re.compile(r"#if (!?)(KV_\w+)")


@cache
def _lines(name: str) -> list[str]:
    text = re.sub(r"//.*", "", (FOLDER / name).read_text(encoding="utf-8"))
    return [line.strip() for line in text.splitlines() if line.strip() not in ("", "#pragma once")]


def _expand(name: str, defines: Mapping[str, object], cuda: bool, seen: set[str]) -> list[str]:
    """A file with its includes pasted in and its `#if KV_...` branches chosen.

    MLX copies a kernel's whole text at every launch, so what is left out is time saved.
    """
    name = _CUDA_STAND_INS.get(name, name) if cuda else name
    if name in seen:
        return []
    seen.add(name)
    out: list[str] = []
    branches: list[bool | None] = []  # None for a condition that is left to the compiler
    for line in _lines(name):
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
        lines += _expand("cuda_prelude.h", defines, cuda, seen)
    lines += _expand(f"{kernel}.metal", defines, cuda, seen)
    opening = lines.index(_BODY)
    return "\n".join(lines[:opening]) + "\n", "\n".join(lines[opening + 1 : -1])


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="kvcache-", ignore_cleanup_errors=True)


def as_include(text: str) -> str:
    """A short stand-in for `text`, for CUDA's compiler, which can read it from a private file."""
    try:
        path = Path(_scratch().name, f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.h")
        if not re.fullmatch(r"[\w/.-]+", str(path), re.ASCII):
            return text
        if not path.exists():
            path.write_text(text, encoding="utf-8")
    except OSError:
        return text
    # MLX adds a parameter for each of these words that it finds in a body.
    words = " ".join(dict.fromkeys(_ASKS_FOR_PARAMETER.findall(text)))
    return f'#include "{path}"\n' + (f"// {words}\n" if words else "")
