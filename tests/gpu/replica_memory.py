#!/usr/bin/env python3
"""Compare the host memory of two replicas with that of one. Two must take under 1.2 times as much.

    replica_memory.py CHECKPOINT [--device cuda:0] [--flags='...']

The memory is the PSS of every process of the server, once each replica has answered. Both replicas use the one device,
and each must give the lone replica's log-probabilities, to the bit. $SPILLWAY_BIN names the binary.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from gpu_check import complete, health, serving

LIMIT = 1.2
# Most experts cross PCIe at each use, so the rate shows how fast the GPU reads them.
GPU_FLAGS = "--moe-cache-size 300 --vram-limit 16GiB --num-tokens 8192"
PROMPT = list(range(100, 164))
TOKENS = 32


def gibibytes(pids: list[int], field: str) -> float:
    lines = [line.split() for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(words[1]) for words in lines if words[0] == f"{field}:") / 2**20


def measure(checkpoint: Path, devices: list[str], flags: str) -> tuple[float, list[list[float]], list[str]]:
    """The memory, each replica's log-probabilities of the prompt, and what is wrong."""
    began = time.monotonic()
    with serving(
        checkpoint, "replicas", f"--device {','.join(devices)} --deterministic {flags}", ("ok", "degraded")
    ) as port:
        while any(worker["status"] == "loading" for worker in health(port)["workers"]):
            time.sleep(0.05)
        loaded, scores, rates = time.monotonic() - began, [], []
        # Idle replicas take turns.
        for _ in devices:
            scored: dict[str, Any] = {"prompt": PROMPT[:32], "max_tokens": 1, "echo": True, "logprobs": 0}
            scores.append(complete(port, scored)["logprobs"]["token_logprobs"][1:32])
        for _ in devices:
            start = time.monotonic()
            complete(port, {"prompt": PROMPT[:1], "max_tokens": TOKENS, "ignore_eos": True, "seed": 1})
            rates.append(f"{TOKENS / (time.monotonic() - start):.1f}")
        time.sleep(0.5)
        state = health(port)
        workers = state["workers"]
        pids = [state["gateway"]["pid"], state["scheduler"]["pid"], *(worker["pid"] for worker in workers)]
        total, shared = gibibytes(pids, "Pss"), gibibytes(pids, "Pss_Shmem")
        huge = gibibytes(pids[-1:], "ShmemPmdMapped") + gibibytes(pids[-1:], "AnonHugePages")
    print(
        f"{len(devices)} replica(s): {total:.2f} GiB, {shared:.2f} of it shared; huge pages: {huge:.2f} a worker; "
        f"loaded in {loaded:.1f} s; {' and '.join(rates)} tok/s; {[worker['experts'] for worker in workers]}",
        flush=True,
    )
    faults = [f"{w['id']} is {w['status']}: {w['reason']}" for w in workers if w["status"] != "ok"]
    faults += [f"{w['id']} ran nothing" for w in workers if not w["work"]]
    return total, scores, faults + [text for w in workers for text in w["warnings"] if "shar" in text or "pin" in text]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--flags", help=f"flags for both servers [on a GPU: {GPU_FLAGS}]")
    args = parser.parse_args()
    flags = args.flags or ("" if args.device == "cpu" else GPU_FLAGS)
    (one, (wanted,), faults), (two, scores, more) = (measure(args.checkpoint, [args.device] * n, flags) for n in (1, 2))
    faults += more + ([] if scores == [wanted] * 2 else ["the log-probabilities differ"])
    passed = two < LIMIT * one and not faults
    print("ok  " if passed else "FAIL", f"two replicas take {two / one:.3f} times the memory of one", *faults)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
