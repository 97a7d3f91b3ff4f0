"""Verification passes sound conversions and fails corrupted ones, and a checkpoint that breaks a floor is tried."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
import tiny
from checkpoints import Case, settings
from harness import run, serve

EXPERT = "model.layers.1.block_sparse_moe.experts.2.w1.weight"
OVERQUANTIZE = ["--format", "q4_0", "--tensor-type", "hc_attn_inject=q4_0", "--allow-below-floor"]


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def convert(model, out, *flags):
    result = run("convert", "--model", model, "--out", out, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["verification"]


def verify(source, output):
    result = run("inspect", source, "--diff", output, "--verify", "--json")
    report = json.loads(result.stdout)["verification"]
    assert result.returncode == (not report["passed"]), result.stderr
    return report


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    """A Flash-Next with two channels that are large for every token, as trained models have, and gates that weigh one
    against the other. Q8_0 keeps that balance. Q4_0 has no code for +8, so every gate of attention shuts."""
    folder = tmp_path_factory.mktemp("sensitive")
    checkpoints.build(Case(settings("qwen4_exp_text", checkpoints.ALIGNED_FLASH, ple_layer_ids=[])), folder)

    def balance(tensors):
        for name, tensor in tensors.items():
            if "embed_tokens" in name:
                tensor[:, :2] = 4
            elif re.search(r"(o|out|down)_proj", name):
                tensor[..., :2, :] = 0
            elif "hc_norm" in name:
                tensor[:2] = 0
            elif "attn_hyper_connection.block_inject" in name:
                tensor[:, 0], tensor[:, 1] = -512, 512

    edit(folder, balance)
    return folder


def test_overquantized_gates_fail_because_the_prompt_is_ignored(sensitive, tmp_path):
    sound = convert(sensitive, tmp_path / "sound", "--format", "q4_0")
    assert sound["outputs"]["prompt_spread"] > sound["outputs"]["source_prompt_spread"] / 2
    assert not json.loads(run("inspect", tmp_path / "sound", "--json").stdout)["warnings"]

    out = tmp_path / "crushed"
    result = run("convert", "--model", sensitive, "--out", out, *OVERQUANTIZE)
    assert result.returncode == 1 and "ignores its prompt" in result.stderr, result.stderr
    # Each tensor is as good as its type allows, so only running the model can tell.
    assert " row " not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["sound"]

    assert convert(sensitive, out, *OVERQUANTIZE, "--no-verify") is None
    words = ("blk.0.hc_attn_inject.weight and 2 like it are q4_0", "8 bits", "ignore its prompt")
    # Whether or not the model fits.
    for flags in ([], ["--ram", "1MiB", "--vram", "0"]):
        (warning,) = json.loads(run("inspect", out, "--json", *flags).stdout)["warnings"]
        assert all(word in warning for word in words), warning
    assert warning in run("convert", "--model", out, "--format", "gguf-f32", "--dry-run").stdout
    with serve(model=out, expect="unavailable") as server:
        reason = server.health()["workers"][0]["reason"]
    assert reason.startswith("the model ignores its prompt") and warning in reason


def test_the_figures_are_those_that_transformers_gives(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    model = checkpoints.build("mistral", source)[torch.float32]
    shutil.copytree(source, output)
    # A head that is a tenth too strong makes the same change to any prompt's logits: it sharpens them.
    edit(output, lambda tensors: tensors.update({"lm_head.weight": 1.1 * tensors["lm_head.weight"].float()}))
    report = verify(source, output)
    torch.manual_seed(0)
    with torch.no_grad():
        logits = model(torch.randint(checkpoints.VOCABULARY, (32, 32))).logits
    before, after = logits.log_softmax(-1), (1.1 * logits).log_softmax(-1)
    wanted = (before.exp() * (before - after)).sum(-1).mean().item()
    assert report["outputs"]["kl_divergence"] == pytest.approx(wanted, rel=0.1)
    assert report["outputs"]["top1_agreement"] == 1
    (head,) = (line for line in report["tensors"] if line["format"] == "f32")
    assert (head["worst_tensor"], head["error"]) == ("lm_head.weight", pytest.approx(0.1, rel=1e-4))
    assert "lm_head.weight is off by 10.0%" in report["faults"][0]


def swap_experts(tensors):
    other = EXPERT.replace("w1", "w3")
    tensors[EXPERT], tensors[other] = tensors[other], tensors[EXPERT]


def swap_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["t5"], vocabulary["t6"] = vocabulary["t6"], vocabulary["t5"]


CORRUPTIONS = {
    "row 200 of embed_tokens.weight": lambda out: edit(out, lambda it: it["model.embed_tokens.weight"][200].zero_()),
    "layers.1.mlp.experts.2.gate_proj.weight is off": lambda out: edit(out, swap_experts),
    "NaN or an infinity in row 3": lambda out: edit(out, lambda it: it[EXPERT][3, 5].fill_(torch.nan)),
    "no longer predicts": lambda out: edit(out, lambda it: it["lm_head.weight"].neg_()),
    "sliding window": lambda out: edit_json(out / "config.json", lambda it: it.update(sliding_window=500)),
    "rotary frequencies": lambda out: edit_json(out / "config.json", lambda it: it.update(rope_theta=10500.0)),
    'token 5 is "t6"': lambda out: edit_json(out / "tokenizer.json", swap_tokens),
}


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_a_corrupted_model_fails_by_name(fault, tmp_path):
    source, output = tiny.write(tmp_path / "source"), tiny.write(tmp_path / "output")
    CORRUPTIONS[fault](output)
    report = verify(source, output)
    assert any(fault in line for line in report["faults"]), report


def test_a_copy_is_exact_and_says_what_was_skipped(tmp_path):
    report = verify(tiny.write(tmp_path / "source"), tiny.write(tmp_path / "output"))
    assert [(line["format"], line["tensors"], line["error"]) for line in report["tensors"]] == [("f32", 41, 0)]
    assert (report["outputs"]["kl_divergence"], report["outputs"]["top1_agreement"]) == (0, 1)
    assert "random tokens" in report["skipped"][0]


@pytest.mark.parametrize("kind", ["bf16", "fp8-block", "nvfp4", "mxfp4", "q4_0", "q4_1"])
def test_sound_conversions_of_a_sharp_random_model_pass(kind, tmp_path):
    report = convert(tiny.write(tmp_path / "source"), tmp_path / "out", "--format", kind)
    assert report["passed"] and 0 < report["outputs"]["kl_divergence"] < report["outputs"]["kl_limit"]


def test_a_trained_model_is_run_on_text_in_pieces(smollm2, tmp_path):
    report = convert(smollm2, tmp_path / "out", "--format", "q8_0")
    assert (report["skipped"], report["warnings"]) == ([], [])
    assert report["outputs"]["kl_divergence"] < 0.01 < report["outputs"]["prompt_spread"]
    assert report["outputs"]["top1_agreement"] > 0.9


@pytest.mark.parametrize(("name", "kind"), [("gpt-oss", "bf16"), ("granite-resaved", "fp8-block")])
def test_parts_of_fused_experts_are_held_to_the_type_in_the_file(name, kind, tmp_path):
    """The loader gives these biases, and FP8 rows that start partway through a block, as F32."""
    checkpoints.build(Case(checkpoints.CASES[name].config, torch.float32), tmp_path / "source")
    assert convert(tmp_path / "source", tmp_path / "out", "--format", kind)["passed"]


def test_a_vision_tower_is_compared_too(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    checkpoints.build("qwen3.5-tied", source)
    assert convert(source, output, "--format", "bf16")["passed"]
    edit(output, lambda tensors: tensors["model.visual.merger.linear_fc1.weight"][2].zero_())
    assert "row 2 of model.visual.merger.linear_fc1.weight" in verify(source, output)["faults"][0]


def test_a_model_whose_logits_would_outgrow_the_memory_is_not_run(tmp_path):
    source, rows = tiny.write(tmp_path / "source"), 600_000
    edit_json(source / "config.json", lambda config: config.update(vocab_size=rows, tie_word_embeddings=True))

    def widen(tensors):
        del tensors["lm_head.weight"]
        tensors["model.embed_tokens.weight"] = torch.zeros(rows, tiny.WIDTH, dtype=torch.bfloat16)

    edit(source, widen)
    report = verify(source, source)
    assert report["passed"] and report["outputs"] is None and "were not run" in report["skipped"][-1]
