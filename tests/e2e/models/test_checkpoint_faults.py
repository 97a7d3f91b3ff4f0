"""A broken checkpoint leaves the server up, and its reason reaches `/health`, the client and `inspect`."""

import json
import os
import shutil

import pytest
from safetensors.torch import load, save_file

import checkpoints
import tiny
from harness import run, serve

SHARD = "model-00002-of-00003.safetensors"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    checkpoints.build("qwen3-moe-fp8", folder)
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "model")


def configure(**changes):
    return lambda folder: tiny.configure(folder, **changes)


def fill_last_norm(value):
    def change(folder):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        shard = folder / index["weight_map"]["model.norm.weight"]
        tensors = load(shard.read_bytes())
        tensors["model.norm.weight"] = tensors["model.norm.weight"].clone().fill_(value)
        save_file(tensors, shard)

    return change


FAULTS = {
    "truncated shard": (lambda folder: os.truncate(folder / SHARD, 100_000), [SHARD, "truncated", "100000 bytes"]),
    "missing shard": (lambda folder: (folder / SHARD).unlink(), [SHARD, "missing"]),
    "LFS pointer": (lambda folder: (folder / SHARD).write_text(LFS_POINTER), [SHARD, "git lfs pull"]),
    "missing tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), ["tokenizer.json", "missing"]),
    "malformed config": (lambda folder: (folder / "config.json").write_text('{"a": 1,\n}'), ["config.json", "line 2"]),
    "wrong shape": (configure(moe_intermediate_size=64), ["experts.0.gate_proj.weight", "[128, 256]", "[64, 256]"]),
    "missing tensor": (configure(num_hidden_layers=3), ["layers.2.input_layernorm.weight", "missing"]),
    "unused layer": (configure(num_hidden_layers=1), ["layers.1.input_layernorm.weight", "no place"]),
    "PEFT adapter": (
        lambda folder: (folder / "adapter_config.json").write_text("{}"),
        ["adapter_config.json", "merge"],
    ),
    "n-gram ban": (
        lambda folder: (folder / "generation_config.json").write_text('{"no_repeat_ngram_size": 3}'),
        ["generation_config.json", "no_repeat_ngram_size is 3", "remove it"],
    ),
    "NaN norm": (fill_last_norm(float("nan")), [".safetensors", "model.norm.weight holds NaN at index 0"]),
    "absurd size": (configure(hidden_size=2**62), ["hidden_size", str(2**62)]),
    "other quantization": (configure(quantization_config={"quant_method": "exl3"}), ["exl3", "NVFP4"]),
    "other architecture": (configure(model_type="mamba"), ["mamba", "qwen3_moe"]),
    "other activation": (configure(hidden_act="gelu"), ["hidden_act", "gelu"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_reason_is_reported(folder, fault):
    spoil, parts = FAULTS[fault]
    spoil(folder)
    run("inspect", folder).assert_mistake(*parts)
    with serve(model=folder, expect="unavailable") as server:
        reply = server.post("/v1/completions", {"prompt": "t2", "max_tokens": 1})
        assert reply.status == 503
        for reason in (server.health()["workers"][0]["reason"], reply.json()["error"]["message"]):
            assert all(part in reason for part in parts), reason


@pytest.mark.parametrize(("fault", "remedy"), [("n-gram ban", "generation settings"), ("missing shard", "--model")])
def test_only_a_fault_of_the_model_itself_asks_for_another_checkpoint(folder, fault, remedy):
    FAULTS[fault][0](folder)
    with serve(model=folder, expect="unavailable") as server:
        (worker,) = server.health()["workers"]
    assert remedy in worker["remedy"]
    assert ("complete checkpoint" in worker["reason"] + worker["remedy"]) == (fault == "missing shard")


def test_weights_left_as_zeros_are_refused(folder):
    fill_last_norm(0)(folder)
    with serve(model=folder, expect="unavailable") as server:
        assert "1 of the model's norms hold only zeros" in server.health()["workers"][0]["reason"]


def test_a_tokenizer_larger_than_the_embedding_is_refused(folder, smollm2):
    shutil.copy(smollm2 / "tokenizer.json", folder)
    with serve(model=folder, expect="unavailable") as server:
        assert "the tokenizer has 49152 tokens" in server.health()["workers"][0]["reason"]


def test_files_saved_on_windows_give_the_same_reply(sound, folder):
    template = "{% for m in messages %}\nt5 {{ m.content }}\n{% endfor %}\n"
    (folder / "chat_template.jinja").write_text(template)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    settings = {"max_tokens": 8, "temperature": 0}
    with serve(model=sound) as server:
        expected = server.post("/v1/completions", {"prompt": "t5 t6 t7"} | settings).json()["choices"][0]["text"]
    with serve(model=folder / SHARD) as server:
        reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "t6 t7"}]} | settings)
    assert reply.json()["usage"]["prompt_tokens"] == 3
    assert reply.json()["choices"][0]["message"]["content"].split() == expected.split() != []
