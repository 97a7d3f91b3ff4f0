"""The step loop over real processes: what a request gets must not depend on what else the worker is doing."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import checkpoints
from harness import serve

# Five pages: enough to admit two requests, but not for both to finish.
SMALL_CACHE = 320


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A model with a KV cache, recurrent state and experts."""
    folder = tmp_path_factory.mktemp("hybrid")
    checkpoints.build("qwen3.6-moe-fused-e8m0", folder)
    return folder


def request(seed, prompt_length, max_tokens):
    prompt = random.Random(seed).choices(range(2, checkpoints.VOCABULARY - 1), k=prompt_length)
    sampling = {"temperature": 1.0, "top_p": 0.9, "seed": seed, "ignore_eos": True}
    return {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "echo": True,
        "logprobs": 0,
        "return_token_ids": True,
    } | sampling


# Each grows into a third page.
REQUESTS = [request(seed, length, 180 - length) for seed, length in enumerate([1, 2, 9, 31, 50, 63, 64, 130])]


def complete(server, body):
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.text
    choice = reply.json()["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]


@pytest.fixture(scope="module")
def alone(hybrid):
    with serve(model=hybrid) as server:
        return [complete(server, body) for body in REQUESTS]


@pytest.mark.parametrize(
    "flags",
    [(), ("--max-prefill-length", 7), ("--max-running-requests", 3), ("--num-tokens", SMALL_CACHE)],
    ids=["batched", "chunked", "queued", "preempted"],
)
def test_seeded_output_is_the_same_as_alone(hybrid, alone, flags):
    with serve(*flags, "--log-level", "debug", model=hybrid) as server, ThreadPoolExecutor(len(REQUESTS)) as pool:
        together = list(pool.map(lambda body: complete(server, body), REQUESTS))
        assert ("a request is preempted" in server.log()) == ("--num-tokens" in flags)
    for (ids, logprobs), (wanted_ids, wanted_logprobs) in zip(together, alone, strict=True):
        assert ids == wanted_ids
        assert len(logprobs) == 179 and logprobs == pytest.approx(wanted_logprobs, abs=2e-3)


def test_the_advertised_context_can_be_served_to_its_last_token(hybrid):
    with serve("--num-tokens", SMALL_CACHE, model=hybrid) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == SMALL_CACHE
        for length in (1, SMALL_CACHE - 1):
            assert len(complete(server, request(0, length, SMALL_CACHE - length))[1]) == SMALL_CACHE - 1
        assert server.post("/v1/completions", request(0, SMALL_CACHE, 1)).status == 400


def test_an_idle_worker_takes_no_processor_time(hybrid):
    with serve(model=hybrid) as server:
        complete(server, REQUESTS[-1])
        (worker,) = server.children("worker")
        before = sum(worker.cpu_times()[:2])
        time.sleep(2)
        assert sum(worker.cpu_times()[:2]) - before < 0.1


def test_logits_that_are_not_finite_fail_one_request_and_show_in_health(hybrid, alone, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    poison = checkpoints.VOCABULARY - 1
    tensors = load_file(hybrid / "model.safetensors")
    next(tensor for name, tensor in tensors.items() if "embed_tokens" in name and "mtp" not in name)[poison] = torch.nan
    checkpoints.write_weights(folder, tensors)
    with serve(model=folder, expect="ok") as server:
        reply = server.post("/v1/completions", {"prompt": [5] * 40 + [poison] * 20, "max_tokens": 4})
        assert reply.status == 500 and "not finite" in reply.text, reply.text
        health = server.wait_for_health(lambda health: health["status"] == "degraded", "the failure to show")
        assert "not finite" in health["workers"][0]["reason"]

        # This request inherits the failed one's page and recurrent state.
        assert complete(server, REQUESTS[2] | {"max_tokens": 0})[1] == pytest.approx(alone[2][1][:8], abs=2e-3)
        health = server.wait_for_health(lambda health: health["status"] == "ok", "the worker to be trusted again")
        assert any("not finite" in warning for warning in health["workers"][0]["warnings"])
