"""Draft heads as llama.cpp's converter stores them, and in the other published forms, against transformers."""

import json
import random
import re
from statistics import mean

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import conversions
import gguf_files
import heads
import llama_cpp
from checkpoints import AWKWARD_EXPERTS, AWKWARD_FLASH, AWKWARD_HYBRID, Case, multimodal, settings
from device import ALLOWANCE, FLAGS
from harness import run, serve

FAMILIES = {
    # It comes first, as the converter keeps Flash-Next's names for an indexer's tensors once it has used them.
    "glm-5": (
        settings(
            "glm_moe_dsa",
            checkpoints.AWKWARD_MLA,
            checkpoints.GLM_MLA,
            checkpoints.AWKWARD_DSA,
            num_hidden_layers=3,
        ),
        "GlmMoeDsa",
    ),
    "qwen3.5": (settings("qwen3_5_text", AWKWARD_HYBRID), "Qwen3_5"),
    "qwen3.6": (
        settings("qwen3_5_moe_text", AWKWARD_HYBRID, AWKWARD_EXPERTS, shared_expert_intermediate_size=45),
        "Qwen3_5Moe",
    ),
    "flash-next": (settings("qwen4_exp_text", AWKWARD_FLASH, ple_layer_ids=[1]), "Qwen4Exp"),
    "glm": (settings("glm4_moe", checkpoints.AWKWARD_GLM), "Glm4Moe"),
    "glm-flash": (
        settings("glm4_moe_lite", checkpoints.AWKWARD_MLA, checkpoints.GLM_MLA, num_hidden_layers=3),
        "Glm4MoeLite",
    ),
    "nemotron": (checkpoints.nemotron(checkpoints.LATENT_NEMOTRON, num_nextn_predict_layers=1), "NemotronH"),
    # It comes last, as the converter keeps `--mtp` in its class, which the others inherit from.
    "qwen3-next": (settings("qwen3_next", checkpoints.AWKWARD_NEXT), "Qwen3Next"),
}
BORROWED = ("token_embd.weight", "output.weight")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder with each family's safetensors, its whole GGUF and its draft-only one, and the references."""
    torch.set_num_threads(1)
    out, jobs, references = tmp_path_factory.mktemp("heads"), [], {}
    for name, (text, architecture) in FAMILIES.items():
        config = multimodal(text | {"mtp_num_hidden_layers": 1})
        config["architectures"] = [f"{architecture}ForConditionalGeneration"]
        if name.startswith(("glm", "nemotron", "qwen3-next")):
            # These are text models, and Qwen3-Next's config does not announce the head.
            config = text | {"architectures": [f"{architecture}ForCausalLM"]}
        models = checkpoints.build(Case(config), out / name)
        head = heads.attach(models[torch.float32])
        heads.store_within(out / name, head)
        references[name] = (
            (models[torch.float32], head),
            (models[torch.bfloat16], heads.rounded(head, models[torch.bfloat16])),
        )
        for file, flags in ((f"{name}.gguf", []), (f"mtp-{name}.gguf", ["--mtp"])):
            jobs.append([out / name, "--outtype", "bf16", *flags, "--outfile", out / file])
    llama_cpp.convert(jobs)
    return out, references


def assert_drafts_match(references, model, *flags, meaning=lambda token: token):
    """`meaning` gives the token of the reference that a drafted one stands for."""
    prompt = random.Random(3).choices(range(checkpoints.VOCABULARY), k=20)
    logs = ("--log-level", "trace", "--log-format", "json")
    flags = (*FLAGS, "--num-tokens", 512, "--speculation", "head", "--draft-tokens", 2, *logs, *flags)
    with serve(*flags, model=model, expect="ok") as server:
        body = {"prompt": prompt, "max_tokens": 7, "seed": 1, "ignore_eos": True, "return_token_ids": True}
        output = server.post("/v1/completions", body).json()["choices"][0]["token_ids"]
        lines = [json.loads(line) for line in server.log().splitlines() if "the head drafted" in line]
    errors, noise = [], []
    # A deeper draft would follow from the token as it was drafted.
    for after, line in {line["after"]: line for line in reversed(lines)}.items():
        exact, rough = (heads.logprobs(*pair, prompt + output[:after], [0])[0] for pair in references)
        errors.append(abs(line["logprob"] - exact[meaning(line["token"])].item()))
        noise.append((exact - rough).abs().mean().item())
    assert len(errors) >= 3 and mean(errors) <= ALLOWANCE * mean(noise), (errors, noise)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_file_drafts_with_its_last_block(converted, name):
    out, references = converted
    assert_drafts_match(references[name], out / f"{name}.gguf")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_head_survives_conversion_either_way(converted, tmp_path, name):
    out, references = converted
    conversions.convert(out / name, tmp_path / "there", "gguf-f32")
    conversions.assert_same_gguf((tmp_path / "there").iterdir(), [out / f"{name}.gguf"])
    conversions.convert(out / f"{name}.gguf", tmp_path / "back", "bf16")
    found, wanted = load_file(tmp_path / "back/model.safetensors"), heads.tensors(references[name][0][1])
    if name.startswith("glm"):
        wanted = heads.as_layer(wanted, 3)
    found = {key: tensor for key, tensor in found.items() if key.startswith(("mtp.", "model.layers.3."))}
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["qwen3.6", "flash-next"])
def test_a_draft_only_file_brings_its_own_output(converted, tmp_path, name):
    """Its rows are turned upside down, which the target's are not. The target is safetensors."""
    out, references = converted
    flipped = gguf_files.rewritten(
        out / f"mtp-{name}.gguf",
        tmp_path / "draft.gguf",
        lambda name, rows: {name: rows[::-1] if name == "output.weight" else rows},
    )
    last = checkpoints.VOCABULARY - 1
    assert_drafts_match(references[name], out / name, "--draft-model", flipped, meaning=lambda token: last - token)


def test_tables_and_experts_are_placed_by_their_names_in_the_file(converted):
    model = converted[0] / "flash-next.gguf"
    names = [it.name for it in gguf.GGUFReader(model).tensors if it.name.endswith(("embd.weight", "_exps.weight"))]
    assert "per_layer_token_embd.weight" in names
    result = run("inspect", "--json", model, "--vram", "8GiB", "-ot", ",".join(f"^{name}$=mmap" for name in names))
    assert result.returncode == 0, result.stderr
    lines = json.loads(result.stdout)["plan"]["memory_plan"]
    assert ("n-gram table", "disk") in [(line["name"], line["place"]) for line in lines]


def shared(name, rows):
    """A stray copy of the trunk's mixer must not be taken for the head's own."""
    spare = {re.sub(r".*hc_head", "output_hc", name): np.zeros_like(rows)} if "hc_head" in name else {}
    return {} if name in BORROWED else {name: rows} | spare


def older(name, rows):
    return {re.sub(r".*hc_head", "output_hc", name): rows}


def forked(name, rows):
    if "eh_proj" in name:
        return dict(
            zip((name.replace("eh_proj", half) for half in ("fc_embd", "fc_hidden")), np.split(rows, 2, 1), strict=True)
        )
    return {} if ".indexer." in name else {name.replace("hc_head", "hc"): rows}


@pytest.mark.parametrize("form", [shared, older, forked])
def test_every_published_form_of_a_draft_only_file(converted, tmp_path, form):
    out, references = converted
    draft = gguf_files.rewritten(out / "mtp-flash-next.gguf", tmp_path / "draft.gguf", form)
    assert_drafts_match(references["flash-next"], out / "flash-next.gguf", "--draft-model", draft)


@pytest.mark.parametrize(
    ("source", "change", "words"),
    [
        ("qwen3.6", lambda name, rows: {name: rows}, 'general.architecture is "qwen35moe": the model is qwen4_exp'),
        (
            "flash-next",
            lambda name, rows: {name: rows[1:] if "attn_k.w" in name else rows},
            "tensor blk.3.attn_k.weight has shape",
        ),
        (
            "flash-next",
            lambda name, rows: {} if "hc_head" in name else {name: rows},
            "tensor blk.3.nextn.hc_head_norm.weight is missing",
        ),
        (
            "flash-next",
            lambda name, rows: {name: rows} | ({"d2t": rows} if "enorm" in name else {}),
            "tensor d2t maps a trimmed vocabulary",
        ),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(converted, tmp_path, source, change, words):
    out, _ = converted
    draft = gguf_files.rewritten(out / f"mtp-{source}.gguf", tmp_path / "draft.gguf", change)
    with serve("--draft-model", draft, model=out / "flash-next.gguf", expect="unavailable") as server:
        reason = server.health()["workers"][0]["reason"]
    assert "draft.gguf" in reason and words in reason, reason
