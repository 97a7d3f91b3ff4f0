"""`convert --lora` against PEFT's own merge."""

import json

import peft
import pytest
import torch
import transformers

import tiny
from harness import run


def adapt(folder, **settings):
    """Writes a seeded Qwen3 and an adapter for it, and returns PEFT's merged weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **heads, initializer_range=0.1))
    model.save_pretrained(tiny.write(folder / "base"))
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config)
    for name, tensor in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(tensor, std=0.2)
    model.save_pretrained(folder / "adapter")
    return model.merge_and_unload().state_dict()


def convert(folder, *flags):
    return run("convert", "--model", folder / "base", "--lora", folder / "adapter", "--out", folder / "out", *flags)


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "rank_pattern": {"v_proj": 9}}])
def test_the_weights_are_those_of_pefts_merge(tmp_path, settings):
    wanted = adapt(tmp_path, **settings)
    done = convert(tmp_path, "--format", "f16", "--json")
    assert done.returncode == 0, done.stderr
    verification = json.loads(done.stdout)["verification"]
    assert verification["passed"] and verification["outputs"]["kl_divergence"] < 1e-4
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32).state_dict()
    torch.testing.assert_close(got, wanted, rtol=2**-10, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"v_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_that_is_more_than_the_sum_is_refused(tmp_path, settings, words):
    adapt(tmp_path, **settings)
    convert(tmp_path, "--format", "q8_0").assert_mistake(words, "merge_and_unload")
    assert not (tmp_path / "out").exists()


def test_another_models_adapter_is_refused(tmp_path):
    adapt(tmp_path, target_modules=["q_proj"])
    tiny.write(tmp_path / "base")
    convert(tmp_path, "--format", "bf16").assert_mistake("q_proj", "another model's")
