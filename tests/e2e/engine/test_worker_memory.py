"""The memory plan: what it promises holds, and what cannot fit is refused with the numbers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import serve


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_host_memory_stays_within_the_weights_and_the_planned_caches(granite):
    with serve("--num-tokens", 512, "--max-running-requests", 4, model=granite) as server, ThreadPoolExecutor() as pool:
        bodies = [{"prompt": list(range(start, start + 120)), "max_tokens": 4} for start in (100, 900, 5000, 20000)]
        assert [reply.status for reply in pool.map(lambda body: server.post("/v1/completions", body), bodies)] == [
            200
        ] * 4
        (worker,) = server.health()["workers"]
        peak = peak_memory(worker["pid"])
    plan = {line["name"]: line["bytes"] for line in worker["memory_plan"]}
    weights = sum(file.stat().st_size for file in granite.glob("*.safetensors"))
    assert plan["weights"] + plan["experts"] == pytest.approx(weights, rel=0.01)
    assert weights / 2 < peak <= 1.1 * sum(plan.values())


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [(("--num-tokens", 10**9), "lower --num-tokens"), (("--memory-ratio", 0.00001), "raise --memory-ratio")],
)
def test_a_plan_that_cannot_fit_is_refused_and_the_server_stays_up(smollm2, flags, remedy):
    with serve(*flags, model=smollm2, expect="unavailable") as server:
        reply = server.post("/v1/completions", {"prompt": "Hello"})
        assert reply.status == 503 and server.get("/livez").status == 200
        assert all(words in reply.text for words in ("of host memory", "KV cache", "is free", remedy)), reply.text
