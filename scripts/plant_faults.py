"""Plant faults, one at a time, in a copy of the project, and see that the tests catch each."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

# File, right text, wrong text, and the test file that should notice.
FAULTS = [
    ("metal_src/placement.h", "slot - (slots - keep)", "slot - slots", "state_machine"),
    ("metal_src/append.metal", "fields[kv::COUNT] || skipped", "fields[kv::COUNT]", "cache"),
    ("metal_src/attend.metal", "position - seen >= span", "position - seen > span", "attention"),
    ("metal_src/history.h", "min(token, history.end - 1)", "token", "attention"),
    ("metal_src/merge.metal", "threadgroup_barrier(mem_flags::mem_threadgroup);", "", "attention"),
    ("metal_src/gather.metal", "token < plan[kv::KEEP]", "token < 0", "attention"),
    ("metal_src/quantize.h", "+ 0xffffu) >> 16", "+ 0x8000u) >> 16", "quantized"),
    ("metal_src/upload.metal", "? c11_strides[axis]", "? c1_strides[axis]", "uploads"),
    (
        "kvcache/targets/launcher.py",
        "storage.ticket = outputs.pop(0)",
        "outputs.pop(0)",
        "cache",
    ),
    (
        "kvcache/spec/positions.py",
        "max(self.rollback, MAX_FUSED_QUERIES)",
        "self.rollback",
        "attention",
    ),
    ("kvcache/spec/positions.py", "keep < target < floor", "keep < target < floor - 1", "cache"),
    ("kvcache/storage/blocks.py", " or self.claims.item(block) > 0", "", "pool_machine"),
    ("kvcache/storage/chain.py", "self.allocator.unpin(_real(passed))", "pass", "pool"),
    ("kvcache/storage/chain.py", "first_pinned = stem.length", "pass", "pool_machine"),
    (
        "kvcache/storage/chain.py",
        "other.borrowed = self.borrowed =",
        "other.borrowed =",
        "pool_machine",
    ),
    (
        "kvcache/storage/contiguous.py",
        "is None else retention.slack",
        "is None else 64",
        "attention",
    ),
    (
        "kvcache/storage/prefixes.py",
        "first // _WIDTH + shared",
        "first // _WIDTH + PAGE_TOKENS",
        "pool",
    ),
]


def is_caught(name: str, right: str, wrong: str, tests: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for part in ("kvcache", "metal_src", "tests", "scripts"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        (ROOT / "build").mkdir(exist_ok=True)
        Path(folder, "build").symlink_to(ROOT / "build")  # Shares the compiled kernels.
        text = (ROOT / name).read_text()
        if text.count(right) != 1:
            sys.exit(f"{name} has {text.count(right)} copies of {right!r}. Update this script.")
        Path(folder, name).write_text(text.replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/test_{tests}.py"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    caught = done.returncode == 1 or done.returncode < 0  # a failed test, or a guard page
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    print(f"{'caught' if caught else 'MISSED'}  {name}: {right}\n        {''.join(failed)[:110]}")
    return caught


if __name__ == "__main__":
    results = [is_caught(*fault) for fault in FAULTS]
    print(f"{sum(results)} of {len(results)} caught")
    sys.exit(not all(results))
