#!/usr/bin/env python3
"""Times switches between two models to the first token, and checks that an unloaded server holds no VRAM.

tests/gpu/switching.py FIRST SECOND [FLAG...]

The first round hashes the weights and compiles kernels, and so is shown but not counted. It needs nvidia-smi, unless
the flags have `--device cpu`.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import harness

ROUNDS = 4


def vram_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()))


def first_token(server: harness.Server, name: str) -> float:
    start = time.perf_counter()
    reply = server.post("/v1/completions", {"model": name, "prompt": [5, 6, 7], "max_tokens": 1})
    assert reply.status == 200 and reply.json()["model"] == name, reply.text
    return time.perf_counter() - start


if __name__ == "__main__":
    first, second, *flags = sys.argv[1:]
    used = (lambda: 0) if "cpu" in flags else vram_mib
    before, device = used(), [] if "--device" in flags else ["--device", "cuda:0"]
    with harness.serve("--model", second, "--max-loaded-models", 1, *device, *flags, model=first) as server:
        names = [model["id"] for model in server.get("/v1/models").json()["data"]]
        times = [first_token(server, name) for _ in range(ROUNDS) for name in reversed(names)]
        start = time.perf_counter()
        assert server.post("/models/unload", {}).status == 200
        unloading, after = time.perf_counter() - start, used()
    print("seconds to the first token:", *(f"{seconds:.2f}" for seconds in times))
    print(f"median {statistics.median(times[2:]):.2f} s; unloading took {unloading:.2f} s")
    print(f"VRAM in use: {before} MiB before the server, {after} MiB with it unloaded")
    assert after <= before
