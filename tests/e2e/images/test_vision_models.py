"""Each family of vision models against transformers, through its own processor."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest
import torch
import transformers

import harness
import heads
import llama_cpp
import pictures
import vision
from completions import distances
from device import ALLOWANCE, FLAGS, MAX_ERROR
from harness import run, serve
from operations import Metrics

NEW_TOKENS = 12
# One is shrunk to the processor's limit, one is stretched to whole tokens, and the last is enlarged.
WIDE, TALL, SPECK = pictures.shapes(333, 150), pictures.shapes(75, 140, 1), pictures.shapes(21, 13, 2)
MESSAGES = [("Compare ", WIDE, "with", TALL, "and say what differs."), (SPECK, TALL, "Why?")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.set_num_threads(1)
    return functools.cache(lambda name: vision.build(name, tmp_path_factory.mktemp("vision")))


def chat(server, parts, **settings):
    """The length of the prompt, and the tokens of the greedy reply with their log-probabilities."""
    body = {"messages": [pictures.user(*parts)], "temperature": 0, "logprobs": True, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", body | {"max_tokens": NEW_TOKENS, "ignore_eos": True} | settings)
    assert reply.status == 200, reply.text
    choice = reply.json()["choices"][0]
    return reply.json()["usage"], choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


def check(model, server):
    with ThreadPoolExecutor(len(MESSAGES)) as pool:
        replies = list(pool.map(lambda parts: chat(server, parts), MESSAGES))
    # This one resumes within its second image.
    messages = [*MESSAGES, (*MESSAGES[0][:-1], "Well?")]
    replies.append(chat(server, messages[-1]))
    noise, errors = [], []
    for parts, (usage, ids, found) in zip(messages, replies, strict=True):
        prompt = model.inputs(*parts)
        assert (
            server.post("/tokenize", {"messages": [pictures.user(*parts)]}).json()["tokens"]
            == prompt.input_ids[0].tolist()
        )
        assert usage["prompt_tokens"] == prompt.input_ids.shape[1]
        exact, rounded = (vision.logprobs(model.references[t], prompt, ids) for t in (torch.float32, torch.bfloat16))
        taken = (range(NEW_TOKENS), ids)
        noise += distances(rounded[taken].tolist(), exact[taken])
        errors += distances(found, exact[taken])
    allowed = min(ALLOWANCE * mean(noise), MAX_ERROR)
    print(f"mean error {mean(errors):.6f}; allowed {allowed:.6f}")
    assert mean(errors) <= allowed


# Gemma's images must each fit a step. The others' are cut anywhere.
@pytest.mark.parametrize("name", vision.MODELS)
def test_matches_transformers(built, name):
    flags = ("--num-tokens", 4096, "--max-prefill-length", 80 if name == "gemma4" else 37)
    with serve(*flags, *FLAGS, model=built(name).folder, expect="ok") as server:
        check(built(name), server)


@pytest.mark.parametrize(("name", "stages"), [("qwen3.6", 2), ("qwen3-vl", 3)])
def test_stages_take_their_part_of_the_rows_and_drafts_their_positions(tmp_path, name, stages):
    model = vision.build(name, tmp_path)
    if name == "qwen3.6":
        heads.store_within(tmp_path, heads.attach(model.references[torch.float32]))
    flags = ("--device", ",".join(["cpu"] * stages), "--pipeline-parallel-size", stages, "--moe-cpu-threads", 1)
    with serve(*flags, "--num-tokens", 4096, "--draft-tokens", 3, model=tmp_path, expect="ok") as server:
        check(model, server)
        assert name != "qwen3.6" or Metrics(server.get("/metrics").text)("drafted_tokens_total", source="head") > 0


def test_a_gguf_finds_the_mmproj_that_llama_cpp_wrote_beside_it(tmp_path_factory, tmp_path):
    """An mmproj does not say what sizes the processor keeps images to."""
    names = ("qwen3-vl", "gemma4")
    built = functools.cache(lambda name: vision.build(name, tmp_path_factory.mktemp("vision"), small=False))
    projectors = {name: tmp_path / f"mmproj-{name}-BF16.gguf" for name in names}
    llama_cpp.convert(
        [[built(it).folder, "--mmproj", "--outtype", "bf16", "--outfile", projectors[it]] for it in names]
    )
    for name in names:
        file = tmp_path / f"{name}-BF16.gguf"
        converted = run("convert", "--model", built(name).folder, "--format", "gguf-bf16", "--out", file)
        assert converted.returncode == 0, converted.stderr
        with serve("--num-tokens", 4096, *FLAGS, model=file, expect="ok") as server:
            check(built(name), server)
    run("inspect", file, "--mmproj", projectors["qwen3-vl"]).assert_mistake("<|image_pad|>", "--mmproj")


def test_published_smolvlm_gives_transformers_tokens_and_answers(tmp_path):
    """Each picture is one tile and, by a smaller longest side, two more. The published 17 would take minutes here."""
    published = harness.hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    for file in published.iterdir():
        (tmp_path / file.name).symlink_to(file.resolve())
    settings = json.loads((published / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(published, dtype=torch.float32)
    parts = (pictures.sign("SPILLWAY", 700, 260), "What does the sign say?")
    with serve("--num-tokens", 2048, *FLAGS, model=tmp_path, expect="ok") as server:
        usage, ids, _ = chat(server, parts, ignore_eos=False)
    prompt = vision.inputs(processor, *parts)
    assert usage["prompt_tokens"] == prompt.input_ids.shape[1]
    assert vision.logprobs(reference, prompt, ids).argmax(-1).tolist() == ids
    assert "spillway" in processor.decode(ids).lower()
