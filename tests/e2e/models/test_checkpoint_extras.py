"""Whatever in a model's files would change the output is honoured or refused by name, in every container."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import checkpoints
import conversions
import gguf_files
import scripted
import tiny
from harness import run, serve

PROMPT = [5, 6, 7]
LORA, UNKNOWN = "model.layers.0.mlp.up_proj.lora_A.weight", "model.layers.0.mlp.extra_proj.weight"


def convert(model, out, kind):
    done = run("convert", "--model", model, "--out", out, "--format", kind)
    assert done.returncode == 0, done.stderr
    return out


def add_to_safetensors(path, name):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.ones(4, 8)}, path)


def add_to_ftw(folder, name):
    path = folder / "freetoken_weight.json"
    index = json.loads(path.read_text())
    place = {"global_off": index["total_bytes"], "nbytes": 128}
    (folder / "more.ftw").write_bytes(np.ones(32, np.float32).tobytes())
    index["shards"].append({"file": "more.ftw"} | place)
    index["tensors"].append({"name": name, "kind": "weight", "dtype": "float32", "shape": [4, 8]} | place)
    path.write_text(json.dumps(index))


def add_to_gguf(folder, name):
    (path,) = folder.glob("*.gguf")

    def change(key, rows):
        return {key: rows, name: np.ones((4, 8), np.float32)} if key == "output_norm.weight" else {key: rows}

    gguf_files.rewritten(path, folder / "new", change).replace(path)


CONTAINERS = {
    "bf16": lambda folder, name: add_to_safetensors(folder / "model.safetensors", name),
    "q4nx": lambda folder, name: add_to_safetensors(folder / "model.q4nx", name),
    "ftw-bf16": add_to_ftw,
    "gguf-f32": add_to_gguf,
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A model that every container can hold."""
    folder = tmp_path_factory.mktemp("hybrid")
    sizes = checkpoints.ALIGNED_HYBRID | {"num_hidden_layers": 2, "full_attention_interval": 2}
    checkpoints.build(checkpoints.Case(checkpoints.settings("qwen3_5_text", sizes)), folder)
    return folder


@pytest.mark.parametrize("kind", CONTAINERS)
def test_unknown_tensors_and_adapters_are_refused_by_name(hybrid, tmp_path, kind):
    sound = tmp_path / "sound"
    conversions.convert(hybrid, sound, kind)
    for index, name in enumerate((LORA, UNKNOWN, "adapter_config.json")):
        folder = shutil.copytree(sound, tmp_path / str(index))
        if name.endswith(".json"):
            (folder / name).write_text('{"peft_type": "LORA"}')
        else:
            CONTAINERS[kind](folder, name)
        run("inspect", folder).assert_mistake(name)
        run("convert", "--model", folder, "--format", "bf16", "--dry-run").assert_mistake(name)
    with serve(model=tmp_path / "1", expect="unavailable") as server:
        assert UNKNOWN in server.health()["workers"][0]["reason"]


def transformers_reply(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, tokenizer=tokenizer)
    return ids[0, len(PROMPT) :].tolist()


def reply(server):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    return server.post("/v1/completions", body).json()["choices"][0]


def test_bans_and_biases_give_transformers_tokens_and_survive_conversion(tmp_path):
    folder = tiny.write(tmp_path / "model")
    settings, replies = {"eos_token_id": 0}, [transformers_reply(folder)]
    # Each setting in turn takes away the first token that the ones before it led to.
    for key, spell in {
        "suppress_tokens": lambda token: [token],
        "bad_words_ids": lambda token: [[token]],
        "sequence_bias": lambda token: [[[token], -4.0], [[9], 2.5]],
    }.items():
        settings[key] = spell(replies[-1][0])
        (folder / "generation_config.json").write_text(json.dumps(settings))
        replies.append(transformers_reply(folder))
    assert len({ids[0] for ids in replies}) == 4

    # transformers takes them from config.json too, where there is no other file.
    (folder / "generation_config.json").unlink()
    tiny.configure(folder, **settings)
    assert transformers_reply(folder) == replies[-1]
    as_gguf = convert(folder, tmp_path / "gguf", "gguf-f32")
    for model in (folder, as_gguf):
        with serve(model=model) as server:
            assert reply(server)["token_ids"] == replies[-1]
    fields = gguf.GGUFReader(next(as_gguf.iterdir())).fields
    assert fields["tokenizer.ggml.suppress_tokens"].contents() == sorted(ids[0] for ids in replies[:2])
    back = json.loads((convert(as_gguf, tmp_path / "back", "bf16") / "generation_config.json").read_text())
    assert sorted(back["sequence_bias"]) == sorted(settings["sequence_bias"])


def test_a_stop_string_ends_the_reply_where_transformers_does(tmp_path):
    folder = tiny.write(tmp_path)
    tokenizer = scripted.byte_tokenizer(special=())
    tokenizer.save(str(folder / "tokenizer.json"))
    whole = transformers_reply(folder)
    stop = next(chr(token) for token in whole[2:] if chr(token).isascii() and chr(token).isalnum())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, "stop_strings": [stop]}))
    wanted = transformers_reply(folder)
    assert len(wanted) < len(whole)
    with serve(model=folder) as server:
        choice = reply(server)
    assert (choice["text"], choice["finish_reason"]) == (tokenizer.decode(wanted[:-1]), "stop")


def test_max_new_tokens_limits_a_request_that_gives_no_limit(tmp_path):
    (tiny.write(tmp_path) / "generation_config.json").write_text('{"max_new_tokens": 3}')
    body = {"prompt": PROMPT, "ignore_eos": True}
    with serve(model=tmp_path) as server:
        replies = [server.post("/v1/completions", body | limit).json() for limit in ({}, {"max_tokens": 5})]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [3, 5]


def test_max_length_limits_no_reply_as_in_vllm(tmp_path):
    (tiny.write(tmp_path) / "generation_config.json").write_text('{"max_length": 20}')
    with serve("--max-model-len", 64, model=tmp_path) as server:
        reply = server.post("/v1/completions", {"prompt": PROMPT, "ignore_eos": True, "max_tokens": None}).json()
    assert reply["usage"]["total_tokens"] == 64


def test_tokens_that_only_tokenizer_config_adds_have_transformers_ids(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(200)}, unk_token="t1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<old>"])
    tokenizer.save(str(tiny.write(tmp_path) / "tokenizer.json"))
    added = {"1000": "<far>", "201": "<new>", "200": "<old>", "7": "t7"}
    decoder = {key: {"content": text, "special": text != "<new>"} for key, text in added.items()}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": decoder}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "t5<new>t6t7 <old><far>"
    wanted = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)(text).input_ids
    with serve(model=tmp_path) as server:
        assert server.post("/tokenize", {"prompt": text}).json()["tokens"] == wanted == [5, 201, 6, 7, 200, 202]


def without_a_decoder():
    tokenizer = scripted.byte_tokenizer(special=())
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def lowercasing():
    tokenizer = scripted.byte_tokenizer(special=())
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def without_its_bytes():
    return Tokenizer(models.BPE({chr(n): n for n in range(128)}, [], unk_token="\0", byte_fallback=True))


@pytest.mark.parametrize("damaged", [without_a_decoder, lowercasing, without_its_bytes])
def test_a_tokenizer_of_bytes_that_loses_text_is_refused(tmp_path, damaged):
    damaged().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    run("inspect", tmp_path).assert_mistake("round trip", "tokenizer.json")


def test_such_a_tokenizer_is_not_served(tmp_path):
    without_a_decoder().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    with serve(model=tmp_path, expect="unavailable") as server:
        refusal = server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})
        assert refusal.status == 503 and "round trip" in refusal.text
        assert server.get("/readyz").status == 503
