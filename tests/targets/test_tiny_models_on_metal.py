"""The tiny models' sizes suit mlx-lm's own Metal kernels, which only a Mac would run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Each was read for what it assumes of its sizes, which is no more than its divisions show.
READ = {
    "attnres_mix",
    "deepseek_v41_sinkhorn",
    "gated_delta_step",
    "gated_delta_step_vec",
    "ssm_kernel",
    "wkv7_kernel",
}


def remainders(source, sizes):
    """Where a kernel divides one of its sizes by a number or another size, and some is left."""
    for size, divisor in re.findall(r"\b(\w+) / (\w+)\b(?!\.)", re.sub("//.*", "", source)):
        by = int(divisor) if divisor.isdigit() else sizes.get(divisor)
        if size in sizes and by and sizes[size] % by:
            yield f"{size} is {sizes[size]}, and is divided by {by}"


def test_no_kernel_divides_a_size_and_drops_the_rest():
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1] / "scripts")}
    printed = subprocess.check_output([sys.executable, HERE / "metal_launches.py"], env=environment)
    launches = [(model, each) for model, own in json.loads(printed).items() for each in own]
    problems = {
        f"{model}, {launch['kernel']}: {problem}"
        for model, launch in launches
        for problem in remainders(launch["source"], launch["sizes"])
    }
    assert not problems, "\n".join(sorted(problems))
    assert {launch["kernel"] for _, launch in launches} == READ, "Read it, then change READ."
