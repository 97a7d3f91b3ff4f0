"""A model split by layers over several workers, against one worker that has it all."""

import contextlib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
import heads
import tiny
from harness import run, serve
from operations import DIRECT, Authority, Role, call

COMMON = ("--num-tokens", 4096, "--moe-cpu-threads", 1)


def stages(count, *flags):
    return ("--device", ",".join(["cpu"] * count), "--pipeline-parallel-size", count, *flags)


def complete(server, prompt, **settings):
    body = {"prompt": prompt, "max_tokens": 20, "seed": 5, "logprobs": 3, "ignore_eos": True, "return_token_ids": True}
    reply = server.post("/v1/completions", body | settings)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]


def experts(health):
    """How many each worker has loaded."""
    lines = [line for worker in health["workers"] for line in worker["memory_plan"] if line["name"] == "experts"]
    return [int(line["detail"].split()[0]) for line in lines]


DRAFTS = ("--draft-tokens", 3, "--max-prefill-length", 37)
SETUPS = {
    "qwen3.6-moe-fp8": [
        stages(2, "--speculation", "lookup", "--draft-tokens", 2),
        stages(3, *DRAFTS, "--stage-transport", "grpc"),
    ],
    # The n-gram table is at the second stage, which therefore needs the tokens as well as the hidden states.
    "flash-next-fp8": [stages(3, *DRAFTS)],
    "gemma4-moe": [stages(3, "--speculation", "lookup", *DRAFTS)],
    # Some stages have no attention.
    "nemotron-latent": [stages(3, *DRAFTS)],
    # The second stage must start at the third layer, as the others share a selection of tokens.
    "glm-5-fp8": [stages(2, *DRAFTS)],
}


@pytest.mark.parametrize("name", SETUPS)
def test_stages_change_no_bit_with_prefixes_drafts_and_load(tmp_path, name):
    torch.set_num_threads(1)
    model = checkpoints.build(name, tmp_path)[torch.float32]
    if name != "gemma4-moe":
        heads.store_within(tmp_path, heads.attach(model))
    start = random.Random(4).choices(range(checkpoints.VOCABULARY), k=100)
    # A few biased tokens make a text that repeats, so that lookups are accepted.
    repeats = {"logit_bias": dict.fromkeys(["5", "6"], 12), "presence_penalty": 0.1}
    requests = [(start, {}), (start[:70] + [9], {"top_k": 20}), (start[:3], repeats), (start[:50], {"echo": True})]

    with serve(*COMMON, "--speculation", "off", "--no-prefix-cache", model=tmp_path, expect="ok") as server:
        wanted = [complete(server, prompt, **settings) for prompt, settings in requests]
        (whole,) = experts(server.health())
    for flags in SETUPS[name]:
        with serve(*COMMON, *flags, model=tmp_path, expect="ok") as server, ThreadPoolExecutor(len(requests)) as pool:
            for each in (map, pool.map):
                assert list(each(lambda it: complete(server, it[0], **it[1]), requests)) == wanted, flags
            first, parts = server.health()["workers"][0], experts(server.health())
            assert f"shared_memory={str('grpc' not in flags).lower()}" in server.log()
        of_head = 0 if "lookup" in flags else 12 if name == "glm-5-fp8" else checkpoints.ALIGNED_EXPERTS["num_experts"]
        assert len(parts) > 1 and sum(parts) == whole + of_head
        assert first["cache"]["cached_tokens"] >= 3 * 64
        assert first["work"]["lookup_drafts" if "lookup" in flags else "head_drafts"]["drafted"] > 0
        assert first["work"]["lookup_drafts"]["accepted"] + first["work"]["head_drafts"]["accepted"] > 0


def test_inspect_predicts_the_split(tmp_path):
    checkpoints.build("qwen3.6-moe-fp8", tmp_path)

    def predicted(*flags):
        return json.loads(run("inspect", tmp_path, "--json", *COMMON, *flags).stdout)["stages"]

    with serve(*COMMON, *stages(2), model=tmp_path, expect="ok") as server:
        workers = server.health()["workers"]
    assert [stage["plan"]["memory_plan"] for stage in predicted(*stages(2))] == [it["memory_plan"] for it in workers]
    cards = ("--pipeline-parallel-size", 2, "--vram")
    large, small = predicted(*cards, "24GiB,4GiB")
    assert small["end_layer"] - small["first_layer"] == 1 < large["end_layer"]
    assert large["plan"]["fits"] and small["plan"]["free_device_memory"] == 4 << 30
    assert predicted(*cards, "8GiB", "--device", "cuda:0,cpu")[1]["plan"]["device"] == "cpu"
    assert not json.loads(run("inspect", tmp_path, "--json", *cards, "16GiB,1MiB").stdout)["plan"]["fits"]
    assert "Stage 2 runs layers 1 to" in run("inspect", tmp_path, *cards, "4GiB,24GiB").stdout
    refusal = run("inspect", tmp_path, "--vram", "8GiB,8GiB")
    refusal.assert_mistake("--vram lists 2", "--pipeline-parallel-size is 1")
    assert refusal.returncode == 2
    run("inspect", tmp_path, *cards, "8GiB", "--layer-split", "9,9").assert_mistake("gives 18 layers")


@pytest.mark.parametrize("changed", ["layers.0.self_attn.v_proj", ".experts."])
def test_stages_that_differ_refuse_each_other_by_name_until_one_is_replaced(tmp_path, changed):
    model, tuned = tiny.write(tmp_path / "model"), tiny.write(tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors[max(name for name in tensors if changed in name)] *= 2
    save_file(tensors, tuned / "model.safetensors")
    tls, token = Authority(tmp_path / "tls").flags("role"), {"SPILLWAY_CLUSTER_TOKEN": "the-right-token-0123456789"}
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler", *tls, env=token))

        def start(role, *flags):
            return stack.enter_context(Role(role, "--scheduler", scheduler.address, *tls, *flags, env=token))

        def stage(number, name, folder, *flags):
            place = ("--group", "pair", "--pipeline-parallel-size", 2, "--pipeline-stage", number, "--worker-id", name)
            served = ("--model", folder, "--served-model-name", "tiny", "--device", "cpu", "--stage-transport", "grpc")
            return start("worker", *place, *served, *COMMON, *flags)

        gateway, first, odd = start("gateway"), stage(1, "left", model), stage(2, "right", tuned, "--deterministic")
        mismatch = re.escape("stage 1 (left) and stage 2 (right) differ in --deterministic (off and on), the weights (")
        assert all(re.match(mismatch, worker.wait_readiness("unavailable").json()["reason"]) for worker in (first, odd))
        with grpc.insecure_channel(first.address, DIRECT) as channel, pytest.raises(grpc.RpcError) as refusal:
            next(call(channel, "StageLink/Pass"))
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

        odd.stop()
        misfit = stage(2, "right", model, "--layer-split", "1,2")
        assert "gives 3 layers to 2 stages, but the model has 2" in misfit.wait_readiness("unavailable").text
        misfit.stop()

        stage(2, "right", model)
        gateway.wait_for_health(lambda health: health["status"] == "ok", "the group")
        assert len(complete(gateway, [5, 6])["token_ids"]) == 20
