"""Metal's rules that can be checked without Apple's compiler.

The emulator applies check_variant() and check_launch() to everything that any test runs.
test_metal_rules.py applies the rest to a matrix of all variants.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest

MAX_BUFFERS = 31
MAX_THREADGROUP_BYTES = 32 * 1024
# A pipeline allows fewer than Apple's 1,024 threads when it needs many registers.
MAX_THREADS = 256

MLX_KERNELS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"

_NOT_IN_METAL = "double|goto|new|delete|virtual|throw|try|catch|dynamic_cast|typeid|register|std"
_RESERVED = "kernel|vertex|fragment|compute|patch|object_data|ray_data|threadgroup_imageblock|main"
_NAME = r"((?:fast::|precise::)?\w+)"
_KEYWORDS = {"if", "for", "while", "return", "constexpr", "sizeof", "buffer"}


def clang():
    """Apple's own clang lacks the targets that these checks compile for."""
    found = shutil.which("clang")
    if sys.platform != "linux" or (found is None and not os.environ.get("CI")):
        pytest.skip("needs clang on Linux")
    assert found, "CI must install clang"
    return found


def check_variant(source, buffers, threadgroup_bytes):
    assert len(buffers) <= MAX_BUFFERS, f"{len(buffers)} buffers"
    assert threadgroup_bytes <= MAX_THREADGROUP_BYTES, f"{threadgroup_bytes} threadgroup bytes"
    code = re.sub(r'\[\[.*?\]\]|".*?"', "", source)
    for problem, pattern in {
        "a word that Metal lacks or reserves": rf"\b({_NOT_IN_METAL}|{_RESERVED})\b|long long",
        "a double literal": r"(?<![\w.])\d+\.\d*(e[-+]?\d+)?(?![\dfe])",
        "an infinity or a NaN test, which fast math may drop": r"INFINITY|\bNAN\b|isnan|isinf",
        "a second const_cast": r"(?s)const_cast.*const_cast",
    }.items():
        found = re.search(pattern, code)
        assert not found, f"{problem}: {found[0][:40]}"


def check_launch(grid, threadgroup):
    threads = threadgroup[0]
    assert threadgroup[1:] == (1, 1) and threads % 32 == 0, f"threadgroup {threadgroup}"
    assert threads <= MAX_THREADS, f"{threads} threads in a threadgroup"
    assert grid[0] % threads == 0, f"grid {grid} is not whole threadgroups"
    assert all(0 < n < 2**31 for n in grid) and max(grid[1:]) < 2**16, f"grid {grid}"


def check_address_spaces(source):
    """Clang rejects a pointer that crosses address spaces. One with none, which Metal rejects too,
    becomes generic. Switching that space off instead would stop clang from copying any struct.
    """
    shim = Path(__file__).with_name("address_spaces.h").read_text()
    command = [
        clang(),
        "-x",
        "clcpp",
        "-cl-std=clc++2021",
        "-target",
        "spir64",
        "-fsyntax-only",
        "-w",
    ]
    text = shim + source.replace("[[kernel]]", "__kernel")
    done = subprocess.run(
        [*command, "-Xclang", "-ast-print", "-"], input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:3000]
    printed = done.stdout[done.stdout.index("namespace kv {") :]
    generic = re.search(r".*__generic.*", printed)
    assert not generic, f"no address space: {generic[0].strip()}"


@cache
def _mlx_text(pattern):
    text = "\n".join(path.read_text() for path in sorted(MLX_KERNELS.glob(pattern)))
    return re.sub(r"//.*", "", text)


@cache
def _mlx_names():
    return set(re.findall(_NAME, _mlx_text("**/*.h")))


def check_precedents(source):
    """Every function, cast and attribute from outside the kernel is one that MLX's kernels use."""
    called = set(re.findall(rf"{_NAME}(?:<[^()<>;]*>)?\(", source))
    called |= set(re.findall(r"\[\[(\w+)", source))
    own = re.findall(r"(?:METAL_FUNC|\[\[kernel\]\])[^(;]*?(\w+)\(|#define (\w+)", source)
    known = _mlx_names() | {n for pair in own for n in pair}
    novel = called - known - _KEYWORDS - {"const_cast"}
    assert not novel, f"no precedent in MLX's kernels: {sorted(novel)}"


def check_names(source):
    """MLX puts its utils.h in front of the source, and the two share macros and globals."""
    prelude = "".join(_mlx_text(f"{name}.h") for name in ("utils", "bf16*", "complex", "defines"))
    theirs, ours = (set(re.findall(r"#define (\w+)", text)) for text in (prelude, source))
    clashes = ours & set(re.findall(r"\w+", prelude)) | theirs & set(re.findall(r"\w+", source))
    assert not clashes, f"macros that clash with MLX's: {sorted(clashes)}"
    depth = 0
    for line in source.partition("[[kernel]]")[0].splitlines():
        allowed = depth or not line.strip() or line.startswith(("#", "namespace kv {"))
        assert allowed, f"outside namespace kv: {line}"
        depth += line.count("{") - line.count("}")
