"""Compile a generated Metal source as C++, once per text."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from native import SANITIZE, build

HERE = Path(__file__).parent
# Most kernels run for less time than optimizing them would take. The libraries that they call are
# loaded already, and reading those would be most of the linker's work.
_QUICK = ["-O0", "-nostdlib", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
KERNEL_FLAGS = ["-Og"] if SANITIZE else [*_QUICK, "-Wl,-Bsymbolic"]

_PARAMETER = re.compile(r"^\s*(.+?) (\w+) \[\[(buffer\(\d+\)|\w+)\]\]", re.MULTILINE)
_ENTRY = """
extern "C" void entry(void** arguments, const Position* position) {{ {name}({arguments}); }}
extern char __start_threadgroup_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_threadgroup_memory[] __attribute__((weak, visibility("hidden")));
extern "C" long threadgroup_bytes() {{
  return __stop_threadgroup_memory - __start_threadgroup_memory;
}}
extern "C" char* threadgroup_start() {{ return __start_threadgroup_memory; }}
"""


@cache
def runtime():
    library = build((HERE / "runtime.cpp").read_text(), ["-O2"], ctypes.RTLD_GLOBAL)
    library.emulator_run.restype = ctypes.c_char_p
    return library


@dataclass
class Compiled:
    source: str
    library: ctypes.CDLL
    buffers: list[str]


@cache
def compile_kernel(source):
    runtime()
    name, signature = re.search(
        r"\[\[kernel\]\] void (\w+)\((.*?)\) \{", source, re.DOTALL
    ).groups()
    buffers, arguments = [], []
    for declared, parameter, attribute in _PARAMETER.findall(signature):
        if not attribute.startswith("buffer"):
            arguments.append(f"position->{attribute}")
            continue
        pointer = f"({declared[:-1]}*)arguments[{len(buffers)}]"
        arguments.append(f"*{pointer}" if declared.endswith("&") else pointer)
        buffers.append(parameter)
    body = source.replace(
        "THREADGROUP_ARRAY threadgroup", "THREADGROUP_ARRAY EMULATED_THREADGROUP_ARRAY"
    )
    entry = _ENTRY.format(name=name, arguments=", ".join(arguments))
    shim = (HERE / "metal_shim.h").read_text().replace("#pragma once", "")
    library = build(shim + body + entry, KERNEL_FLAGS)
    library.threadgroup_start.restype = ctypes.c_void_p
    return Compiled(source, library, buffers)
