"""Files that people have, in other forms: Ollama's, Mistral's and Kimi's tokenizers, and an NVFP4 n-gram table."""

import base64
import json
import random
import re
from statistics import mean

import gguf
import numpy as np
import pytest
import tiktoken
import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.mistral.tokenizer import MistralConverter

import checkpoints
import gguf_files
import packages
import quantizers
import tiny
from checkpoints import ALIGNED_FLASH, AWKWARD_EXPERTS, AWKWARD_HYBRID, VOCABULARY, Case, multimodal, settings
from completions import distances, echo
from conversions import convert
from device import ALLOWANCE, FLAGS
from harness import run, serve

MISTRAL_COMMON = "1.13.1", "98b4d0755b8d90bf4691fa8f1b70cb3b4a8cd4dc1653c4ed08ef3d1c7d2c29af"
TEXTS = ["iPhone don't  HTTPServer\r\n\n a/b 12345", "你好 😀 naïve\t\xad\x7f", "[INST]Hi[/INST]</s> <SPECIAL_77>"]


def assert_matches(server, references):
    ids = random.Random(1).choices(range(VOCABULARY), k=135)
    taken = (range(len(ids) - 1), ids[1:])
    exact, rounded = (checkpoints.logprobs(references[it], ids[:-1])[taken] for it in (torch.float32, torch.bfloat16))
    assert mean(distances(echo(server, ids), exact)) <= ALLOWANCE * mean(distances(rounded.tolist(), exact))


def served(model):
    return serve("--served-model-name", "tiny", "--num-tokens", 1024, *FLAGS, model=model, expect="ok")


def as_gguf(config, folder):
    """The reference models, and the keys and tensors of a file as llama.cpp's converter writes it."""
    torch.set_num_threads(1)
    references = checkpoints.build(Case(config), folder / "source")
    convert(folder / "source", folder / "usual.gguf", "gguf-f32")
    reader = gguf.GGUFReader(folder / "usual.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return references, keys, {tensor.name: tensor.data for tensor in reader.tensors}


def write_blob(path, keys, tensors):
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    gguf_files.finish(writer)
    return path


def test_ollamas_qwen3_5_matches_transformers(tmp_path):
    """Three value heads share each key head, so their order shows."""
    text = settings("qwen3_5_moe_text", AWKWARD_HYBRID, AWKWARD_EXPERTS, shared_expert_intermediate_size=45)
    references, keys, tensors = as_gguf(multimodal(text), tmp_path)
    del keys["qwen35moe.attention.recurrent_layers"], keys["qwen35moe.full_attention_interval"]
    own = {
        "attention.head_count_kv": [0, 1, 0], "rope.dimension_sections": [2, 2, 2], "mrope_sections": [2, 2, 2],
        "rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "norm_top_k_prob": True,
        "feed_forward_length": 0, "vision.block_count": 1, "image_token_id": 5,
    }  # fmt: skip
    keys |= {f"qwen35moe.{key}": value for key, value in own.items()}
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): data for name, data in tensors.items()}
    tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "mtp.fc.weight"], np.zeros((32, 32), np.float32))
    with served(write_blob(tmp_path / "sha256-0", keys, tensors)) as server:
        assert_matches(server, references)
    for key, value in ("ssm.v_head_reordered", False), ("attention.head_count_kv", [0, 1, 2]):
        run("inspect", write_blob(tmp_path / key, keys | {f"qwen35moe.{key}": value}, tensors)).assert_mistake(key)


def test_ollamas_gpt_oss_matches_transformers_and_takes_a_template_from_beside_it(tmp_path):
    sizes = {"hidden_size": 160, "intermediate_size": 96, "num_local_experts": 5, "num_experts_per_tok": 2}
    references, keys, tensors = as_gguf(settings("gpt_oss", checkpoints.PUBLISHED_GPT_OSS, sizes), tmp_path)
    unsaid = ("scaling.type", "yarn_", "expert_feed_forward_length", "vocab_size", "tokenizer.")
    keys = {key.replace("gpt-oss", "gptoss"): it for key, it in keys.items() if not any(part in key for part in unsaid)}
    tokens = [*sorted(ByteLevel.alphabet()), "ab", *(f"<{number}>" for number in range(VOCABULARY - 257))]
    tokenizer = {"model": "gpt2", "pre": "default", "tokens": tokens, "merges": ["a b"]}
    keys |= {"general.architecture": "gptoss"} | {f"tokenizer.ggml.{key}": it for key, it in tokenizer.items()}
    for usual, own in {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}.items():
        tensors = {name.replace(usual, own): data for name, data in tensors.items()}
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}b")
    with served(write_blob(tmp_path / "sha256-0", keys, tensors)) as server:
        assert_matches(server, references)
        reply = server.post("/tokenize", {"messages": [{"role": "user", "content": "a"}]})
        assert reply.json()["tokens"] == [tokens.index("ab")]
    tensors["blk.0.ffn_gate_up_exps.weight"] = tensors.pop("blk.0.ffn_gate_exps.weight").repeat(2, axis=1)
    run("inspect", write_blob(tmp_path / "sha256-1", keys, tensors)).assert_mistake("Ollama", "pull")


def test_of_named_templates_a_request_with_tools_gets_the_one_that_transformers_takes(tmp_path):
    sources = {"default": "t2 {{ messages[0].content }}", "tool_use": "t3 {{ tools[0].function.name }}", "rag": "t4"}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    (tiny.write(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    oracle, messages = PreTrainedTokenizerFast.from_pretrained(tmp_path), [{"role": "user", "content": "t5"}]
    with serve("--tool-call-parser", "hermes", model=tmp_path) as server:
        for tools in None, [{"type": "function", "function": {"name": "t6"}}]:
            found = server.post("/tokenize", {"messages": messages, "tools": tools}).json()["tokens"]
            assert found == oracle.apply_chat_template(messages, tools=tools, return_dict=False)


def test_an_nvfp4_ngram_table_matches_transformers(tmp_path):
    """Its rows have 160 values, as published, and its shards share one global scale."""
    overall = torch.tensor(0.002)

    def shard(weight):
        scales = (quantizers.group_maxima(weight, 16) / 6 / overall).to(torch.float8_e4m3fn)
        codes, values = quantizers.fp4(weight, scales.float() * overall)
        return {"": codes, "_scale": scales}, values

    config = settings("qwen4_exp_text", ALIGNED_FLASH, ple_embed_dim=8 * 160)
    case = Case(config, quantized={r"shard_\d+": shard}, quantization={"quant_method": "modelopt"})
    references = checkpoints.build(case, tmp_path / "model")
    path = tmp_path / "model/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    (module,) = {name.partition(".shard_")[0] for name in tensors if ".shard_" in name}
    save_file(tensors | {f"{module}.weight_scale_2": overall[None]}, path)
    with served(tmp_path / "model") as server:
        assert_matches(server, references)
    done = run("convert", "--model", tmp_path / "model", "--out", tmp_path / "out", "--format", "q8_0")
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def tekken():
    """A published file, for a model that has only its first tokens."""
    version, sha256 = MISTRAL_COMMON
    parts = ("tekken_240911.json",)
    home = packages.unpacked(f"tekken-{version}", f"mistral-common=={version}", sha256, "mistral_common/data/", parts)
    whole = json.loads((home / parts[0]).read_text())
    return whole | {"vocab": whole["vocab"][:6000], "config": whole["config"] | {"default_vocab_size": 6000}}


def with_specials(tekken, *more):
    names = ["<unk>", "<s>", "</s>", *more]
    return tekken | {"special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]}


def with_tekken(folder, contents):
    tiny.configure(tiny.write(folder), vocab_size=6000, tie_word_embeddings=True)
    tensors = {
        name: it.clone() for name, it in load_file(folder / "model.safetensors").items() if "lm_head" not in name
    }
    save_file(tensors | {"model.embed_tokens.weight": torch.randn(6000, tiny.WIDTH)}, folder / "model.safetensors")
    (folder / "tokenizer.json").unlink()
    (folder / "tekken.json").write_text(json.dumps(contents))
    return folder


def test_tekken_json_gives_the_ids_of_transformers(tmp_path, tekken):
    """The first files list no special tokens."""
    listing = with_specials(tekken, "[INST]", "[/INST]")
    folders = [with_tekken(tmp_path / name, contents) for name, contents in {"new": listing, "old": tekken}.items()]
    oracle = MistralConverter(str(folders[0] / "tekken.json")).converted()
    for folder in folders:
        (folder / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
        with served(folder) as server:
            for text in TEXTS:
                wanted = [1, *oracle.encode(text, add_special_tokens=False).ids]
                assert server.post("/tokenize", {"prompt": text}).json()["tokens"] == wanted
            chat = server.post("/tokenize", {"messages": [{"role": "user", "content": TEXTS[0]}]})
            assert chat.json()["tokens"] == [1, 3, *oracle.encode(TEXTS[0], add_special_tokens=False).ids, 4]


# From the templates that mistral-common generates, with TOOLS for the list of tools.
PROMPTS = {
    "v7": '[INST]U1[/INST]A</s>TOOLS[INST]U2[/INST][TOOL_CALLS][{"name": "f", "arguments": {"a": "é"}, "id": '
    '"123456789"}, {"name": "f", "arguments": {"a": "é"}, "id": "223456789"}]</s>[TOOL_RESULTS]123456789[TOOL_CONTENT]R'
    "[/TOOL_RESULTS][TOOL_RESULTS]223456789[TOOL_CONTENT]R[/TOOL_RESULTS]",
    "v11": '[INST]U1[/INST]A</s>TOOLS[INST]U2[/INST][TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"a": "é"}[TOOL_CALLS]f'
    '[CALL_ID]223456789[ARGS]{"a": "é"}</s>[TOOL_RESULTS]123456789[TOOL_CONTENT]R[/TOOL_RESULTS][TOOL_RESULTS]'
    "223456789[TOOL_CONTENT]R[/TOOL_RESULTS]",
    "v13": 'TOOLS[INST]U1[/INST]A</s>[INST]U2[/INST][TOOL_CALLS]f[ARGS]{"a": "é"}[TOOL_CALLS]f[ARGS]{"a": "é"}</s>'
    "[TOOL_RESULTS]R[/TOOL_RESULTS][TOOL_RESULTS]R[/TOOL_RESULTS]",
}


@pytest.mark.parametrize("version", PROMPTS)
def test_tekken_json_alone_gives_the_prompts_of_mistral_common(tmp_path, tekken, version):
    function, ids = {"name": "f", "arguments": {"a": "é"}}, ["123456789", "223456789"]
    turns = [("system", "S"), ("user", "U1"), ("assistant", "A"), ("user", "U2")]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages += [
        {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function} for id in ids]}
    ]
    messages += [{"role": "tool", "content": "R", "tool_call_id": id} for id in ids]
    tools = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}]
    wanted = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]" + PROMPTS[version]
    wanted = wanted.replace("TOOLS", f"[AVAILABLE_TOOLS]{json.dumps(tools)}[/AVAILABLE_TOOLS]")
    listing = with_specials(tekken, *dict.fromkeys(re.findall(r"\[/?[A-Z_]+\]", wanted)))
    with_tekken(tmp_path, listing | {"config": tekken["config"] | {"version": version}})
    with served(tmp_path) as server:
        found = server.post("/tokenize", {"messages": messages, "tools": tools}).json()["tokens"]
        assert found == server.post("/tokenize", {"prompt": wanted, "add_special_tokens": False}).json()["tokens"]


def test_a_conversion_keeps_what_tekken_json_implies(tmp_path, tekken):
    source, out = with_tekken(tmp_path / "source", with_specials(tekken)), tmp_path / "out"
    done = run("convert", "--model", source, "--out", out, "--format", "bf16")
    assert done.returncode == 0, done.stderr
    found, oracle = AutoTokenizer.from_pretrained(out), MistralConverter(str(source / "tekken.json")).converted()
    assert (found.bos_token, found.eos_token) == ("<s>", "</s>")
    assert found.encode(TEXTS[0]) == [1, *oracle.encode(TEXTS[0], add_special_tokens=False).ids]


def test_a_broken_tekken_json_is_named(tmp_path, tekken):
    config, vocab = tekken["config"], tekken["vocab"]
    cases = {
        "vocab has 6000 entries": {"config": config | {"default_vocab_size": 2**40}},
        "default_num_special_tokens": {"config": config | {"default_num_special_tokens": 2**40}},
        "entry 1 of vocab": {"vocab": [vocab[0], vocab[1] | {"token_bytes": "?"}, *vocab[2:]]},
        "listed twice": {"vocab": [vocab[0], vocab[0] | {"rank": 1}, *vocab[2:]]},
    }
    for number, (words, change) in enumerate(cases.items()):
        run("inspect", with_tekken(tmp_path / str(number), tekken | change)).assert_mistake("tekken.json", words)


# Moonshot's `pat_str`.
KIMI_PATTERN = "|".join([
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+",
])  # fmt: skip
KIMI_TOKENS = {"[BOS]": 5744, "<|im_end|>": 5746, "<think>": 5766, "[PAD]": 5999}
# Each is a token, so that a text which is cut otherwise gives other ids.
STRADDLERS = [" 你好", "a你", "好b", "你好", ";\n/", "don't", "1234"]


def with_tiktoken(folder, tekken, change=lambda lines: lines, **settings):
    """Tekken's pieces stand in for Kimi's, in a file with Windows' line endings."""
    pieces = [base64.b64decode(it["token_bytes"]) for it in tekken["vocab"][:5744]]
    missing = [text.encode() for text in STRADDLERS if text.encode() not in pieces]
    pieces[-len(missing) :] = missing
    lines = change([f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)])
    (with_tekken(folder, {}) / "tekken.json").unlink()
    (folder / "tiktoken.model").write_bytes("".join(f"{line}\r\n" for line in lines).encode())
    named = {id: {"content": text, "special": text != "<think>"} for text, id in KIMI_TOKENS.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": named, "bos_token": "[BOS]"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {piece: rank for rank, piece in enumerate(pieces)}


def test_kimis_tiktoken_model_gives_the_ids_of_tiktoken_also_after_conversion(tmp_path, tekken):
    ranks, special = with_tiktoken(tmp_path / "source", tekken), KIMI_TOKENS | {"<|reserved_token_5745|>": 5745}
    oracle = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    convert(tmp_path / "source", tmp_path / "gguf", "q8_0")
    assert gguf.GGUFReader(next((tmp_path / "gguf").iterdir())).fields["tokenizer.ggml.pre"].contents() == "kimi-k2"
    for folder in ("source", "gguf"):
        with served(tmp_path / folder) as server:
            for text in [*TEXTS, *STRADDLERS, "DON'T a你好b", "x".join(special)]:
                found = server.post("/tokenize", {"prompt": text}).json()["tokens"]
                assert found == oracle.encode(text, allowed_special="all"), (folder, text)


def test_a_broken_tiktoken_model_is_named(tmp_path, tekken):
    cases = {
        "line 2 must have": {"change": lambda lines: [lines[0], *lines[2:]]},
        "listed twice": {"change": lambda lines: [lines[0], lines[0].replace(" 0", " 1"), *lines[2:]]},
        "lists no tokens": {"change": lambda _: []},
        "an id in 5744..6000": {"added_tokens_decoder": {"7": {"content": "x"}}},
        "only for Kimi": {"tokenizer_class": "Other"},
    }
    for number, (words, change) in enumerate(cases.items()):
        with_tiktoken(tmp_path / str(number), tekken, **change)
        run("inspect", tmp_path / str(number)).assert_mistake(words)
