"""With --deterministic, a request's tokens and log-probabilities are the same to the bit, whatever else goes on."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import checkpoints
import heads
from device import DEVICE, FLAGS
from harness import serve

# The first is the plain run that the others must equal.
SETUPS = [
    ["--speculation", "off", "--no-prefix-cache", "--max-running-requests", 1],
    ["--draft-tokens", 3, "--max-prefill-length", 37],
    ["--speculation", "lookup", "--moe-cpu-threads", 1],
]
if DEVICE != "cpu":
    SETUPS += [["--moe-cache-size", 12], ["--moe-cache-size", 2], ["--moe-cache-size", 12, "--pin-limit", "1MiB"]]


def complete(server, prompt, **settings):
    body = {"prompt": prompt, "max_tokens": 80, "seed": 5, "logprobs": 3, "ignore_eos": True, "return_token_ids": True}
    reply = server.post("/v1/completions", body | settings)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]


@pytest.mark.parametrize("name", ["qwen3.6-moe-fp8", "gpt-oss-mxfp4", "flash-next-fp8"])
def test_batching_caching_drafting_and_placement_change_no_bit(tmp_path, name):
    torch.set_num_threads(1)
    model = checkpoints.build(name, tmp_path)[torch.float32]
    if not name.startswith("gpt-oss"):
        heads.store_within(tmp_path, heads.attach(model))
    seeded = random.Random(4)
    start = seeded.choices(range(checkpoints.VOCABULARY), k=150)
    # A few biased tokens make a text that repeats, so that lookups are accepted.
    repeats = {"logit_bias": dict.fromkeys(["5", "6", "7"], 12), "presence_penalty": 0.1}
    requests = [(start, {}), (start[:140] + [9] * 50, {"top_k": 20}), (start[:3], repeats), ([8], {"temperature": 0})]

    wanted = None
    for flags in SETUPS:
        with serve(*FLAGS, "--deterministic", "--num-tokens", 4096, *flags, model=tmp_path, expect="ok") as server:
            alone = [complete(server, prompt, **settings) for prompt, settings in requests]
            with ThreadPoolExecutor(len(requests)) as pool:
                together = list(pool.map(lambda request: complete(server, request[0], **request[1]), requests))
            (worker,) = server.health()["workers"]
        wanted = wanted or alone
        assert alone == wanted and together == wanted, flags
        if "--draft-tokens" in flags:
            drafts = [worker["work"][f"{source}_drafts"]["accepted"] for source in ("lookup", "head")]
            assert sum(drafts) > 0 and worker["cache"]["cached_tokens"] > 0
