"""Plant faults, one at a time, in a copy of the core, and see that the tests catch each.

Arguments pick the faults whose file or test has one of them in its name.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent

# File in kvcache/, right text, wrong text, and the test file that should notice.
FAULTS = [
    ("targets/launcher.py", "  storage.ticket, *outputs =", "  _, *outputs =", "core/test_cache"),
    ("targets/ops.py", "= _in_order(source)", "= _arrays(source)", "step/test_rings_on_ops"),
    ("targets/ops.py", " and plan.follows_write", "", "core/test_handover"),
    ("model/forward.py", "layer == len(self.retentions) - 1", "True", "lm/test_lm_dropped"),
    ("lm/callers.py", "names) is caches", "names) is not None", "lm/test_lm_dropped"),
    ("spec/lengths.py", "keep < target < floor", "keep < target < floor - 1", "core/test_cache"),
    ("spec/retention.py", "return count > self.slack", "return count > 64", "step/test_attention"),
    ("spec/recurrence.py", "0) + STRIDE", "0) + 4 * STRIDE", "storage/test_checkpoints"),
    ("spec/device.py", '"max_recommended_working_set_size", ', "", "storage/test_budget"),
    ("storage/store.py", "interrupted = REWINDING", "interrupted = None", "core/test_interrupts"),
    ("storage/block_pool.py", "if unsound:", "if False:", "core/test_interrupts"),
    (
        "storage/block_pool.py",
        "origin.epoch < max",
        "origin.epoch + 9 < max",
        "storage/test_origins",
    ),
    ("storage/blocks.py", " or self.cache_count.item(block) > 0", "", "storage/test_pool_machine"),
    ("storage/block_table.py", "self.allocator.unrefer(real(left))", "pass", "storage/test_pool"),
    ("storage/tree.py", "WIDTH + shared\n", "WIDTH + BLOCK_TOKENS\n", "storage/test_pool"),
    ("storage/arenas.py", "self.copy_pages(moves)", "pass", "storage/test_budget"),
    ("storage/arenas.py", "not geometry.shifts(kind)", "True", "storage/test_page_copies"),
    ("storage/geometry.py", "= 0.95, 0.95", "= 0.5, 0.5", "storage/test_budget"),
    (
        "storage/priority.py",
        "[: Priority.NEEDED]",
        "[Priority.NEEDED :: -1]",
        "storage/test_eviction",
    ),
    ("storage/priority.py", "_PATIENCE = 16", "_PATIENCE = 1", "storage/test_eviction"),
    (
        "storage/conversations.py",
        "index.supersede(node, priority)",
        "pass",
        "storage/test_eviction",
    ),
    ("storage/conversations.py", "ending.opening - NEAR <=", "0 <=", "storage/test_eviction"),
    ("storage/eviction.py", "TURN if index.rewrites", "TURN if False", "storage/test_eviction"),
    ("storage/sequences.py", "pool.arenas.errors.confirm()", "pass", "disk/test_nothing_wrong"),
    ("disk/restore.py", "pool.arenas.errors.confirm()", "pass", "disk/test_nothing_wrong"),
    ("disk/copies.py", "arenas.errors.confirm()", "pass", "disk/test_nothing_wrong"),
    ("storage/finite.py", "plan)[:2]", "plan)[:1]", "disk/test_nothing_wrong"),
    ("storage/prefixes.py", "(exact and b != NONE)", "False", "disk/test_same_rows"),
    ("storage/tree.py", "filter(None, [node.latest])", "()", "disk/test_same_rows"),
    ("storage/sequences.py", "index.forget(node, other.block)", "pass", "disk/test_same_rows"),
    ("disk/writer.py", "is None or stale or", "is None or", "disk/test_same_rows"),
    ("disk/writer.py", "self.backlog.add_prompt(released)", "pass", "disk/test_same_rows"),
    ("disk/writer.py", "and floor < e.stop", "and last < e.stop", "disk/test_same_rows"),
    ("disk/index.py", "WHERE :kind != {STATE}", "WHERE 0", "disk/test_same_rows"),
    ("disk/writer.py", "self._pool.index.unsaved()", "[]", "disk/test_nothing_lost"),
    ("disk/backlog.py", "old.is_continued_by(stored)", "True", "disk/test_nothing_lost"),
    ("storage/conversations.py", "last.prompt_end + NEAR", "2**40", "disk/test_nothing_lost"),
    ("storage/conversations.py", "not hit.line[-1].guess", "True", "storage/test_branches"),
    (
        "storage/sequences.py",
        "    if not guess:\n        land",
        "    if 1:\n        land",
        "storage/test_branches",
    ),
    ("storage/eviction.py", "(block, Priority.LIKELY)", "(block, 7)", "storage/test_branches"),
    ("spec/recurrence.py", "max(2 * below", "max(9 * below", "storage/test_branches"),
    ("engine/sequence.py", "(*self.marks, *checkpoints)", "self.marks", "server/test_same_reply"),
    ("engine/sequence.py", '= "seeded", self.grid, request', "= request", "server/test_same_reply"),
    ("engine/device.py", "mx.async_eval(tokens + tokens)", "pass", "server/test_same_reply"),
    ("engine/batches.py", "drawn[n_right] == own[n_right]", "own", "server/test_drafts"),
    ("engine/sampling.py", "shape=least.shape, ", "", "server/test_drafts"),
    ("engine/scheduler.py", " and not runner.decoding", "", "server/test_neighbours"),
]
_passing: set[str] = set()


def is_caught(name: str, right: str, wrong: str, tests: str) -> bool:
    name = f"kvcache/{name}"
    with tempfile.TemporaryDirectory() as folder:
        for part in ("kvcache", "metal_src", "tests", "scripts"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        (ROOT / "build").mkdir(exist_ok=True)
        Path(folder, "build").symlink_to(ROOT / "build")  # Shares the compiled kernels.
        text = (ROOT / name).read_text()
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/{tests}.py"]
        environment = os.environ | {"PYTHONPATH": folder, "KVCACHE_TEST_FULL": "1"}
        run = partial(subprocess.run, command, cwd=folder, env=environment, capture_output=True)
        if tests not in _passing and run().returncode:
            sys.exit(f"tests/{tests}.py fails with no fault planted.")
        _passing.add(tests)
        Path(folder, name).write_text(text.replace(right, wrong))
        done = run(text=True)
    caught = done.returncode == 1 or done.returncode < 0  # a failed test, or a guard page
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    print(f"{'caught' if caught else 'MISSED'}  {name}: {right}\n        {''.join(failed)[:110]}")
    return caught


def is_stale(name: str, right: str, wrong: str, tests: str) -> bool:
    path = ROOT / "kvcache" / name
    found = path.exists() and path.read_text().count(right) == 1
    return not (found and (ROOT / f"tests/{tests}.py").exists())


if __name__ == "__main__":
    if stale := [fault for fault in FAULTS if is_stale(*fault)]:
        sys.exit(f"The text is not there just once, or the test is gone: {stale}")
    picked = [f for f in FAULTS if any(word in f[0] + f[3] for word in sys.argv[1:] or [""])]
    results = [is_caught(*fault) for fault in picked]
    print(f"{sum(results)} of {len(results)} caught")
    sys.exit(not all(results))
