"""`--kv-cache-dtype fp8`, against transformers with torch's own rounding of the keys and values."""

import json
import random
from statistics import mean

import pytest
import torch
from transformers import DynamicCache

import checkpoints
from device import FLAGS
from harness import run, serve


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *arguments, **more):
        keys, values = (it.clamp(-448, 448).to(torch.float8_e4m3fn).to(it.dtype) for it in (keys, values))
        return super().update(keys, values, *arguments, **more)


def test_it_scores_as_transformers_does_with_an_fp8_cache(tmp_path):
    torch.set_num_threads(1)
    model = checkpoints.build("qwen3-tied", tmp_path)[torch.float32]
    ids = random.Random(4).choices(range(checkpoints.VOCABULARY), k=200)
    with serve(*FLAGS, "--kv-cache-dtype", "fp8", "--max-prefill-length", 70, model=tmp_path, expect="ok") as server:
        reply = server.post("/v1/completions", {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0})
    found = torch.tensor(reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:])

    def error(cache):
        with torch.no_grad():
            logits = model(torch.tensor([ids[:-1]]), cache=cache, use_cache=True).logits[0]
        return mean((logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]] - found).abs().tolist())

    rounded, exact = error(Fp8Cache()), error(DynamicCache())
    print(f"mean error {rounded:.5f}, and {exact:.5f} without the rounding")
    assert rounded < exact / 2


@pytest.mark.parametrize("vram", ["0", "16GiB"])
def test_it_halves_the_cache(granite, vram):
    def cache_bytes(*flags):
        result = run("inspect", "--json", granite, "--vram", vram, "--ram", "64GiB", "--num-tokens", 8192, *flags)
        return next(it["bytes"] for it in json.loads(result.stdout)["plan"]["memory_plan"] if it["name"] == "KV cache")

    assert cache_bytes("--kv-cache-dtype", "q8_0") == 8192 * 24 * 2 * 8 * 64 <= cache_bytes() / 2
