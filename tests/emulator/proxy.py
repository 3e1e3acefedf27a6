"""What a kernel would cost on an Apple GPU, estimated by compiling it for an AMD one.

Both run 32 lanes on 32-bit registers, and LLVM compiles for both. See docs/testing.md.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from .metal_rules import MAX_THREADGROUP_BYTES, clang

MAX_REGISTERS = 128
_MULTIPLY = 16  # 8 x 8 x 8 products, over 32 lanes
_COMMAND = "-x clcpp -cl-std=clc++1.0 -cl-no-stdinc -cl-denorms-are-zero -cl-finite-math-only -w "
_COMMAND += "-target amdgcn-amd-amdhsa -mcpu=gfx1030 -nogpulib -O3 -fno-slp-vectorize -S -o - -"
_POSITION = re.compile(r",\s*\w+ \w+ \[\[(thread_\w+|simdgroup_\w+|threadgroup_position\w+)\]\]")
_INSTRUCTION = re.compile(r"^\s+(?:; (?=simd_))?((?:v|s|ds|global|buffer|simd)_\w+)", re.MULTILINE)
_WAITS = ("s_waitcnt", "s_nop", "s_clause", "s_inst_prefetch")


class Cost(NamedTuple):
    registers: int
    spilled_bytes: int
    threadgroup_bytes: int
    loop: list[str]
    """The instructions of the loop that holds the tile multiplies."""

    def __str__(self):
        return (
            f"{self.registers} registers, {self.spilled_bytes} bytes spilled, "
            f"{self.threadgroup_bytes:,} of threadgroup memory"
        )

    @property
    def fits(self):
        within = self.registers <= MAX_REGISTERS and self.threadgroup_bytes <= MAX_THREADGROUP_BYTES
        return within and not self.spilled_bytes

    @property
    def lane_cycles(self):
        """Of one turn of the loop, for each lane."""
        return len(self.loop) + (_MULTIPLY - 1) * self.loop.count("simd_multiply")


def assembly(source):
    limits = f"amdgpu_num_vgpr({MAX_REGISTERS}), amdgpu_flat_work_group_size(32, 256)"
    source = _POSITION.sub("", source).replace("[[kernel]]", f"__kernel __attribute__(({limits}))")
    text = Path(__file__).with_name("proxy.h").read_text() + source
    done = subprocess.run([clang(), *_COMMAND.split()], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def _loop(text):
    """All blocks that the compiler's notes put in the multiplies' loop, but the rare one."""
    blocks = re.split(r"^(?=\.?LBB\d+_\d+:|; %bb\.)", text, flags=re.MULTILINE)

    def header(block):
        note = re.match(r"\.?L(BB\d+_\d+):.*Loop Header|.*\s*; +in Loop: Header=(\w+)", block)
        return note and (note[1] or note[2])

    def raises_maxima(block):
        return block.count("simd_shuffle_xor") >= 6

    headers = {header(block) for block in blocks if "; simd_multiply" in block}
    body = "".join(b for b in blocks if header(b) in headers and not raises_maxima(b))
    return [name for name in _INSTRUCTION.findall(body) if not name.startswith(_WAITS)]


def cost_of(source):
    text = assembly(source)
    fields = ("vgpr_count", "private_segment_fixed_size", "group_segment_fixed_size")
    return Cost(*(int(re.search(rf"\.{name}:\s+(\d+)", text)[1]) for name in fields), _loop(text))
