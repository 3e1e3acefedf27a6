"""Plant faults in the kernels, one at a time, and see that the self-test catches each.

It runs on the GPU if there is one, and otherwise on the emulator. Only a wrong number counts as
caught, since a Mac has none of the emulator's guards. No file is changed.

    python scripts/plant_kernel_faults.py [words of a fault's name]
"""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import mlx.core as mx

from kvcache import targets
from kvcache.spec.formats import Format
from kvcache.targets import selftest, sources
from kvcache.targets.kernels import KernelTarget
from kvcache.targets.selftest import LayerCase, SelfTestFailure

PLAIN = LayerCase(Format(mx.bfloat16, 128, 128))
PAGED = PLAIN._replace(piece_tokens=16)
SLIDING = PLAIN._replace(sliding=True)
QUANTIZED = LayerCase(Format(mx.bfloat16, 128, 128, 4, 4))
WIDE = LayerCase(Format(mx.bfloat16, 512, 512))
LATENT = LayerCase(Format(mx.bfloat16, 512, 64), latent=True)


class Fault(NamedTuple):
    file: str
    right: str
    """Text within one line, where ... stands for any."""
    wrong: str
    case: LayerCase | None = PLAIN
    """The layer whose first calls must catch it, or None if only the whole self-test can."""


FAULTS = {
    "sums are not rescaled": Fault("sweep.h", "sweep.sums[...] *= fade;", ";"),
    "every lane gets the same query columns": Fault(
        "queries.h", "operand_slot(lane)", "operand_slot(lane) % 4"
    ),
    "totals are not rescaled": Fault("sweep.h", "sweep.total[c] *= fade;", ""),
    "every tile gets the first tile's queries": Fault("queries.h", "slot = 32 * tile +", "slot ="),
    "a team does not share its maxima": Fault(
        "sweep.h", "raised[c] = max(raised[c], scratch[...]);", "", None
    ),
    "a team does not share its weights": Fault(
        "sweep.h", "posted[(step / SUM_ROUNDS *", "posted[(coord.member *", WIDE
    ),
    "tokens past the end are weighed": Fault("sweep.h", "% 2 < n_real ?", "% 2 < 99 ?"),
    "a split loses its last token": Fault("attend.metal", "min(begin + ", "min(begin - 1 + "),
    "a spare split does not return": Fault("attend.metal", "if (share.split >= ...) {", "if (0) {"),
    "the last split returns as a spare one": Fault(
        "attend.metal", "if (share.split >= ", "if (share.split + 1 >= "
    ),
    "every share takes the first columns": Fault("share.h", "place.x % n_shares * KV_COLUMNS", "0"),
    "every KV head is the first": Fault(
        "placement.h", "plan[HEADS] + head, shape[1]", "plan[HEADS], shape[1]"
    ),
    "the ring comes round over the kept tokens": Fault(
        "placement.h", "slot - (slots - keep)", "slot - slots"
    ),
    "the gap behind the kept tokens is ignored": Fault(
        "attend.metal", "sequence.phase += share.gap;", ""
    ),
    "the window is a token too wide": Fault("edge.h", "seen >= edges.span", "seen > edges.span"),
    "a query sees the next token": Fault("edge.h", "seen > position", "seen > position + 1"),
    "padded queries are not zeroed": Fault(
        "attend.metal", "if (column.query >= count)", "if (false)"
    ),
    "the sink is dropped": Fault("attend.metal", "if (share.split == 0)", "if (false)"),
    "every split adds the sink": Fault("attend.metal", "if (share.split == 0)", "if (true)"),
    "every head gets the first sink": Fault(
        "attend.metal", "sinks[column.query_head * ", "sinks[0 * "
    ),
    "the softcap is ignored": Fault("scoring.h", "precise::tanh(scaled)", "scaled"),
    "a fused step does not store": Fault(
        "attend.metal", "if (share.first_column == 0)", "if (false)"
    ),
    "partials are merged without rescaling": Fault("softmax.h", "at[i] * theirs", "at[i]"),
    "the merge stops after one batch": Fault(
        "merge.metal", "split += BATCH *", "split += 99 *", None
    ),
    "a page table is read without its stride": Fault(
        "placement.h", " * sequence.members]", "]", PAGED
    ),
    "every piece starts at the first head": Fault(
        "placement.h", "sequence.strip * KV_PIECE_TOKENS", "0", PAGED
    ),
    "a chunk takes the first group's scale": Fault(
        "chunks.h", "chunk.group = (groups...;", "chunk.group = groups[0];", QUANTIZED
    ),
    "a gather leaves out a round of the transform": Fault(
        "batch.h", "reach = 8; reach <", "reach = 16; reach <", QUANTIZED
    ),
    "two tokens share a value's scale": Fault(
        "sweep.h", "value_scales[i / 2]", "value_scales[0]", QUANTIZED
    ),
    "the sweep ignores the rotary part": Fault("sweep.h", "score_round<Values>(...;", "", LATENT),
    "an edge ignores the rotary part": Fault(
        "attend.metal", "products += kv::", "products += 0.0f * kv::", LATENT
    ),
    "a gather screens nothing": Fault("gather.metal", "== 0x7f800000u", "== 1u", SLIDING),
    "a screened token spoils for ever": Fault(
        "gather.metal", "token < plan[kv::KEEP]", "1", SLIDING
    ),
    "a gather takes a new token from storage": Fault(
        "gather.metal", "if (token >= start)", "if (token > start)", SLIDING
    ),
    "an ignored entry is weighed": Fault("sweep.h", "own.x) < IGNORED", "own.x) >= 0u", None),
    "a list reaches past its query": Fault(
        "history.h",
        "listed <= uint(history.position)",
        "listed <= uint(history.position + 1)",
        None,
    ),
    "negative products count in a score": Fault(
        "score.metal", " : 0.0f, 0.0f), weight", " : 0.0f, -99.0f), weight", None
    ),
    "a later round forgets the numbers": Fault(
        "select.metal", "ROUND] == 0;", "ROUND] >= 0;", None
    ),
    "a position that the row lacks is taken": Fault(
        "gather.metal", "position >= start", "position > start", None
    ),
    "the merge drops the recent tokens": Fault("merge.metal", "kv::add_recent(...;", "", None),
    "the merge puts codes in the wrong place": Fault(
        "merge.metal", " + ring_plan[kv::SPAN] + query", " + ring_plan[kv::SPAN]", None
    ),
    "a transfer copies only the first strip": Fault("transfer.metal", "run[0] + strip", "run[0]"),
}


def planted(fault: Fault):
    """A context in which new targets compile the faulty text."""
    pattern, lines = ".*?".join(map(re.escape, fault.right.split("..."))), sources._lines

    def faulty(name: str, cuda: bool) -> list[str]:
        text = "\n".join(lines(name, cuda))
        if name == fault.file:
            text, n_found = re.subn(pattern, fault.wrong, text)
            if not n_found:
                sys.exit(f"{name} no longer has {fault.right!r}. Update {Path(__file__).name}.")
        return text.splitlines()

    return mock.patch.object(sources, "_lines", faulty)


def _first_failure(checks) -> str | None:
    try:
        for check in checks:
            check()
    except SelfTestFailure as failure:
        return str(failure)
    return None


def _is_caught(fault: Fault) -> bool:
    name = next(filter(targets.available, ("metal", "cuda")), None)
    if name is None:
        sys.path.append(str(Path(__file__).parent.parent / "tests"))
        import emulator

        emulator.install()
    target = KernelTarget(name or "metal")
    stages = {"check": selftest.whole(target).values()}
    if fault.case is not None:
        stages["first use"] = [
            partial(selftest.check_case, target, fault.case, selftest.EVERY_CALL)
        ]
    with planted(fault):
        failures = {stage: _first_failure(checks) for stage, checks in stages.items()}
    print("; ".join(f"{stage}: {failure or 'PASSES'}" for stage, failure in failures.items()))
    return all(failures.values())


def main(words: list[str]) -> int:
    if words[:1] == ["--alone"]:
        return not _is_caught(FAULTS[words[1]])
    names, n_caught = [name for name in FAULTS if " ".join(words) in name], 0
    for name in names:  # A faulty kernel may take its process down.
        command = [sys.executable, __file__, "--alone", name]
        done = subprocess.run(command, capture_output=True, text=True)
        said = (done.stdout + done.stderr).strip().rpartition("\n")[2]
        print(f"{'MISSED' if done.returncode else 'caught'}  {name}\n        {said}", flush=True)
        n_caught += not done.returncode
    print(f"{n_caught} of {len(names)} caught")
    return not names or n_caught < len(names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
