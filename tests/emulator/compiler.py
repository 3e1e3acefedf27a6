"""Compile a generated Metal source as C++, once per text."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")
SANITIZE = os.environ.get("KVCACHE_TEST_SANITIZE") == "1"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
FLAGS += ["-Wno-attributes", "-Wno-unknown-pragmas", "-fno-gnu-unique", "-Werror=narrowing"]
FLAGS += ["-march=native"]  # Or each fused multiply-add is a call.
if SANITIZE:
    FLAGS += [
        "-g1",
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
    ]

_PARAMETER = re.compile(r"^\s*(.+?) (\w+) \[\[(buffer\(\d+\)|\w+)\]\]", re.MULTILINE)
_ENTRY = """
extern "C" void entry(void** arguments, const Position* position) {{ {name}({arguments}); }}
extern char __start_threadgroup_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_threadgroup_memory[] __attribute__((weak, visibility("hidden")));
extern "C" long threadgroup_bytes() {{
  return __stop_threadgroup_memory - __start_threadgroup_memory;
}}
extern "C" __attribute__((no_sanitize("address", "undefined"))) void poison() {{
  for (volatile char* at = __start_threadgroup_memory; at < __stop_threadgroup_memory; at++)
    *at = -1;
}}
"""


def _build(text, level, mode=ctypes.RTLD_LOCAL):
    digest = hashlib.sha256(repr((text, level, FLAGS, COMPILER)).encode()).hexdigest()[:24]
    library = BUILD / f"{digest}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            source = library.with_suffix(".cpp")
            source.write_text(text)
            command = [COMPILER, level, *FLAGS, "-x", "c++", "-", "-o", f"{folder}/out.so"]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            done = subprocess.run(
                command, input=text, capture_output=True, text=True, env=environment
            )
            if done.returncode:
                raise RuntimeError(f"{source} does not compile:\n{done.stderr[:4000]}")
            os.replace(f"{folder}/out.so", library)
    return ctypes.CDLL(str(library), mode)


@cache
def runtime():
    library = _build((HERE / "runtime.cpp").read_text(), "-O1", ctypes.RTLD_GLOBAL)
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
    # Kernels spend their time in the runtime, so optimizing them costs more than it saves.
    return Compiled(source, _build(shim + body + entry, "-Og"), buffers)
