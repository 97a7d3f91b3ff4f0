"""tests/gpu/sweep.py, on the CPU: its limits and its report. How fast anything runs is not tested."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import checkpoints

SWEEP = Path(__file__).resolve().parents[2] / "gpu/sweep.py"


def test_a_limit_is_the_arithmetic_that_torch_counts_and_the_worst_case_comes_first(tmp_path):
    model, tokens = checkpoints.build("llama-tied", tmp_path)[torch.float32], 200
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.ones(1, tokens, dtype=torch.long), logits_to_keep=1)
    counts = {op.__name__: count for op, count in counter.get_flop_counts()["Global"].items()}
    # Eager attention computes the masked half too.
    operations = counts["mm"] + counts["bmm"] / 2

    cases = f"{tokens}:1:1 8:4:2@logprobs 8:4:1@n 99999999:1:1"
    # At a million operations a second, arithmetic is the limit.
    arguments = ["--model", tmp_path, "--cases", cases, "--rounds", "1", "--tflops", "1e-6", "--flags=--device cpu"]
    done = subprocess.run([sys.executable, SWEEP, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^ *([\d.]+)% +\S+ +(\S+) .* limit (\S+)$", done.stdout, re.M)
    shares, limits = [float(share) for share, _, _ in rows], {case: float(limit) for _, case, limit in rows}
    assert shares == sorted(shares) and set(limits) == set(cases.split()[:3])
    assert limits[f"{tokens}:1:1"] == pytest.approx(operations / 1e3, rel=0.01)
