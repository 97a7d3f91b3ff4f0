#!/usr/bin/env python3
"""Hold a GPU's kernels against the CPU's on published weights, which have the outliers that random ones lack.

    against_cpu.py MODEL TEXT [SETUP...]

A setup is one of `gpu_check.py golden`'s. Each scores the first 3,000 tokens of the file TEXT, which runs the prefill
kernels, and continues its first 500, which runs the decode kernels. The CPU then scores the same tokens. It prints the
mean difference of the log-probabilities, and fails above the limit.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from gpu_check import GOLDEN, complete, post, serving

SCORED, PROMPT, SAMPLED = 3000, 500, 500
# A bf16 activation can change a router's choice, so a model this small differs by about 0.025 in Q4_K.
LIMIT = 0.04
FLAGS = "--num-tokens 16384 --moe-cpu-threads 2"


def scores(port: int, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    reply = complete(port, {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
    return list(reply["logprobs"]["token_logprobs"][1:])


def error(found: list[float], wanted: list[float]) -> float:
    return mean(abs(a - b) for a, b in zip(found, wanted, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("setups", nargs="*", default=["resident", "hybrid", "sm_86", "sm_75", "sm_60"])
    args = parser.parse_args()
    if unknown := set(args.setups) - set(GOLDEN):
        parser.error(f"no setup {', '.join(unknown)}; there are {', '.join(GOLDEN)}")

    with serving(args.model, "reference", "--device cpu --num-tokens 16384") as cpu:
        tokens = post(cpu, "/tokenize", {"prompt": args.text.read_text(encoding="utf-8")})["tokens"][:SCORED]
        wanted = scores(cpu, tokens)

        def check(setup: str) -> bool:
            sampling = {"max_tokens": SAMPLED, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
            with serving(args.model, setup, f"{GOLDEN[setup]} {FLAGS}") as gpu:
                prefill = error(scores(gpu, tokens), wanted)
                reply = complete(gpu, {"prompt": tokens[:PROMPT]} | sampling)
            rescored = scores(cpu, tokens[:PROMPT] + reply["token_ids"])[-SAMPLED:]
            decode = error(reply["logprobs"]["token_logprobs"], rescored)
            passed = prefill < LIMIT and decode < LIMIT
            print(f"{'ok  ' if passed else 'FAIL'} {setup}: prefill {prefill:.4f}, decode {decode:.4f}", flush=True)
            return passed

        with ThreadPoolExecutor(len(args.setups)) as pool:
            sys.exit(not all(list(pool.map(check, args.setups))))


if __name__ == "__main__":
    main()
