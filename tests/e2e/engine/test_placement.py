"""`--override-tensor`, and where the planner puts lookup tables and the experts that memory cannot hold."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import psutil
import pytest
import torch

import checkpoints
import gguf_files
import heads
from device import ALLOWANCE, DEVICE, FLAGS
from harness import run, serve

GIB = 1 << 30
FLASH, REPACKED = "flash-next-fp8", "qwen3.6-moe-nvfp4"
BY_LAYER = r"layers\.0\.mlp\.experts=device,layers\.1\.mlp\.experts=mmap,layers\.2\.mlp\.experts=CPU"
RUNS = [
    (FLASH, ".=mmap"),
    (FLASH, f"ngram=CPU,embed_tokens=CUDA_Host,{BY_LAYER}"),
    (REPACKED, "mlp.experts|embed_tokens|lm_head=mmap"),
]
if DEVICE != "cpu":
    RUNS += [(FLASH, ".=pinned"), (FLASH, "ngram=device,q_proj|hyper_connection=cpu,k_proj|in_proj_qkv=pinned")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each case's folder, with a draft head in it, and its reference models."""
    torch.set_num_threads(1)
    cases = {}
    for name in (FLASH, REPACKED):
        folder = tmp_path_factory.mktemp("placed")
        cases[name] = folder, checkpoints.build(name, folder)
        heads.store_within(folder, heads.attach(cases[name][1][torch.float32]))
    return cases


def planned(model, *flags, vram="16GiB", ram="64GiB"):
    result = run("inspect", "--json", model, "--vram", vram, "--ram", ram, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["plan"]


def lines(plan):
    return {(line["name"], line["place"]): line["bytes"] for line in plan["memory_plan"]}


def warned(plan, *words):
    return any(all(word in warning for word in words) for warning in plan["warnings"])


@pytest.mark.parametrize("mode", [["--deterministic"]] + ([[]] if DEVICE != "cpu" else []))
@pytest.mark.parametrize(("name", "rules"), RUNS)
def test_every_place_matches_transformers(built, name, rules, mode):
    folder, references = built[name]
    seeded = random.Random(2)
    prompts = [seeded.choices(range(checkpoints.VOCABULARY), k=length) for length in (1, 23, 135)]
    flags = ("--num-tokens", 4096, "--max-prefill-length", 100, "--draft-tokens", 2, *mode, "-ot", rules)
    with serve(*FLAGS, *flags, model=folder, expect="ok") as server, ThreadPoolExecutor(len(prompts)) as pool:

        def complete(prompt):
            body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "logprobs": 1, "ignore_eos": True}
            reply = server.post("/v1/completions", body | {"return_token_ids": True})
            assert reply.status == 200, reply.text
            return reply.json()["choices"][0]

        together = list(pool.map(complete, prompts))
        assert not mode or [complete(prompt) for prompt in prompts] == together
        (worker,) = server.health()["workers"]
    assert (("experts", "disk") in lines(worker)) == ("mmap" in rules), worker["memory_plan"]

    errors, noise = [], []
    for prompt, choice in zip(prompts, together, strict=True):
        ids = prompt + choice["token_ids"]
        taken = (range(len(prompt) - 1, len(ids) - 1), choice["token_ids"])
        exact, rounded = (checkpoints.logprobs(references[t], ids[:-1])[taken] for t in (torch.float32, torch.bfloat16))
        errors += (torch.tensor(choice["logprobs"]["token_logprobs"]) - exact).abs().tolist()
        noise += (rounded - exact).abs().tolist()
    assert mean(errors) <= ALLOWANCE * mean(noise)


def test_device_memory_falls_by_what_leaves_it(built):
    def on_gpu(rules):
        plan = planned(built[FLASH][0], "--num-tokens", 4096, "--override-tensor", rules)
        return plan["device_bytes"], lines(plan)

    whole, _ = on_gpu(".=CUDA0")
    for place, where in (("pinned", "host"), ("cpu", "host"), ("mmap", "disk")):
        taken, plan = on_gpu(f"ngram={place},.=device")
        table = plan["n-gram table", where]
        # A lookup on the CPU takes its state along.
        assert whole - taken == table if place == "pinned" else whole - taken > table


def test_the_ngram_table_is_pinned_if_it_may_be_and_otherwise_mapped(built):
    folder = built[FLASH][0]
    assert ("n-gram table", "host") in lines(planned(folder))
    assert ("n-gram table", "disk") in lines(planned(folder, "--pin-limit", "1KiB"))
    assert ("n-gram table", "disk") in lines(planned(folder, vram="0"))


def test_what_cannot_be_honoured_is_named(built):
    folder = built[FLASH][0]
    plan = planned(folder, "-ot", "experts.*down_proj=cpu,self_attn.k_proj=cpu", "-ot", "self_attn.k_proj=pinned")
    assert warned(plan, "lie together", "gate") and warned(plan, "on the CPU too", "q_proj")
    assert warned(plan, "`self_attn.k_proj=pinned` has no effect")
    assert warned(planned(folder, "-ot", "lm_head=pinned", vram="0"), "ordinary memory", "lm_head")
    assert warned(planned(built[REPACKED][0], "-ot", "lm_head=mmap"), "instead of mapped", "lm_head")
    refusal = planned(folder, "-ot", "lm_head=pinned", "--pin-limit", "1KiB")["refusal"]
    assert "--pin-limit" in refusal and "lm_head" in refusal
    assert "resident" in planned(folder, "-ot", "mlp.experts=pinned", "--moe-strategy", "resident")["refusal"]


def test_patterns_match_either_name_and_must_match_one(tmp_path):
    model = gguf_files.tiny(tmp_path / "model.gguf")
    by_file, canonical = (
        planned(model, "-ot", f"{name}=mmap") for name in (r"^blk\.0\.ffn_up", r"^layers\.0\.mlp\.up")
    )
    assert lines(by_file) == lines(canonical) and by_file["disk_bytes"] == 4 * gguf_files.WIDTH**2
    with serve("-ot", r"blk\.\d{1,2}\.ffn=cpu", "-ot", "nothing=cpu", model=model, expect="unavailable") as server:
        health = server.health()
    assert "`nothing` matches no matrix" in health["reason"] and "token_embd.weight" in health["remedy"]
    run("serve", "--model", model, "-ot", "ffn=ram").assert_mistake("--override-tensor", "`ram`", "mmap")


def test_experts_beyond_host_memory_are_mapped_with_a_warning(granite):
    plan = planned(granite, vram="2GiB", ram="1GiB")
    assert plan["strategy"] == "hybrid" and plan["cached_experts"] > 0 and plan["host_bytes"] < GIB
    assert ("experts", "disk") in lines(plan) and warned(plan, "do not fit", "slow")

    ratio = GIB / psutil.virtual_memory().available
    with serve("--memory-ratio", ratio, model=granite) as server:
        body = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        assert "Paris" in server.post("/v1/completions", body).json()["choices"][0]["text"]
        (worker,) = server.health()["workers"]
        memory = psutil.Process(worker["pid"]).memory_info()
    assert lines(worker)["experts", "disk"] > 2 * GIB and warned(worker, "do not fit", "slow")
    assert memory.rss - memory.shared < GIB
