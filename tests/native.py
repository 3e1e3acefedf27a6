"""Compile C++ and load it, once per text."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(__file__).parent.parent / "build" / "emulator"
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


def build(text, flags, mode=ctypes.RTLD_LOCAL):
    digest = hashlib.sha256(repr((text, flags, FLAGS, COMPILER)).encode()).hexdigest()[:24]
    library = BUILD / f"{digest}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            source = library.with_suffix(".cpp")
            source.write_text(text)
            command = [COMPILER, *flags, *FLAGS, "-x", "c++", "-", "-o", f"{folder}/out.so"]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            done = subprocess.run(
                command, input=text, capture_output=True, text=True, env=environment
            )
            if done.returncode:
                raise RuntimeError(f"{source} does not compile:\n{done.stderr[:4000]}")
            os.replace(f"{folder}/out.so", library)
    return ctypes.CDLL(str(library), mode)
