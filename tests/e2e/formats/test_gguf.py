"""What llama.cpp's converter makes of small checkpoints of every architecture, against transformers on the source."""

import copy
import json
import random
import subprocess
import sys
from statistics import mean

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import checkpoints
import conversions
import gguf_files
import llama_cpp
import quantizers
import tiny
from checkpoints import (
    ALIGNED,
    ALIGNED_EXPERTS,
    ALIGNED_HYBRID,
    AWKWARD,
    AWKWARD_EXPERTS,
    AWKWARD_FLASH,
    AWKWARD_HYBRID,
    Case,
    multimodal,
    settings,
)
from completions import NEW_TOKENS, distances, echo, generate
from device import ALLOWANCE, FLAGS
from harness import ROOT, serve

# fmt: off
# A case, its class in transformers, and the converter's flags.
CASES = {
    "llama": (checkpoints.CASES["llama-biases-llama3"], "LlamaForCausalLM", "--outtype f32 --fuse-qkv"),
    "mixtral": (
        Case(settings("mixtral", AWKWARD, num_local_experts=3, num_experts_per_tok=2, rope_theta=900.0,
                      rope_scaling={"rope_type": "linear", "factor": 3.0}), torch.float16),
        "MixtralForCausalLM", "--outtype f16",
    ),
    "granite": (
        checkpoints.CASES["granite"], "GraniteMoeForCausalLM",
        "--outtype bf16 --split-max-tensors 8 --no-tensor-first-split",
    ),
    "flint": (Case(settings("flint", checkpoints.AWKWARD_FLINT)), "FlintForCausalLM", "--outtype bf16"),
    "glm": (Case(settings("glm4_moe", checkpoints.AWKWARD_GLM)), "Glm4MoeForCausalLM", "--outtype bf16 --no-mtp"),
    "deepseek-v3": (Case(settings("deepseek_v3", checkpoints.AWKWARD_MLA)), "DeepseekV3ForCausalLM", "--outtype bf16"),
    "deepseek-v3.2": (checkpoints.CASES["deepseek-v3.2"], "DeepseekV32ForCausalLM", "--outtype bf16 --no-mtp"),
    "glm-5": (
        Case(settings(
            "glm_moe_dsa", checkpoints.AWKWARD_MLA, checkpoints.GLM_MLA, checkpoints.AWKWARD_DSA, checkpoints.SHARING,
        )),
        "GlmMoeDsaForCausalLM", "--outtype bf16 --no-mtp",
    ),
    "gemma4": (
        Case(checkpoints.gemma4(checkpoints.AWKWARD_GEMMA, checkpoints.GEMMA_EXPERTS)),
        "Gemma4ForConditionalGeneration", "--outtype bf16",
    ),
    # The converter folds `per_expert_scale` into NVFP4's own scales, which take its name.
    "gemma4-nvfp4": (checkpoints.CASES["gemma4-nvfp4"], "Gemma4ForConditionalGeneration", "--outtype bf16"),
    "gemma4-dense": (
        Case(settings("gemma4_text", checkpoints.AWKWARD_GEMMA, enable_moe_block=False), resaved_config=True),
        "Gemma4ForCausalLM", "--outtype bf16",
    ),
    "minimax-m2": (Case(settings("minimax_m2", checkpoints.AWKWARD_MINIMAX)), "MiniMaxM2ForCausalLM", "--outtype bf16"),
    "minimax-m3": (
        Case(checkpoints.minimax_m3(checkpoints.AWKWARD_M3)), "MiniMaxM3SparseForConditionalGeneration",
        "--outtype bf16",
    ),
    "ministral3": (
        Case(checkpoints.mistral3(settings("ministral3", AWKWARD, checkpoints.MINISTRAL3))),
        "Mistral3ForConditionalGeneration", "--outtype bf16",
    ),
    "muse-glimmer": (
        Case(checkpoints.muse_glimmer(checkpoints.AWKWARD_MUSE)), "MuseGlimmerForConditionalGeneration",
        "--outtype bf16",
    ),
    "nemotron": (checkpoints.CASES["nemotron-latent"], "NemotronHForCausalLM", "--outtype bf16"),
    "qwen2": (
        Case(settings("qwen2", AWKWARD, rope_theta=900.0, rope_scaling=checkpoints.YARN | {"beta_fast": 8.0})),
        "Qwen2ForCausalLM", "--outtype bf16",
    ),
    "qwen3": (
        Case(settings("qwen3", ALIGNED, head_dim=64, intermediate_size=256, num_hidden_layers=4, rope_theta=1e6)),
        "Qwen3ForCausalLM", "--outtype f32",
    ),
    "qwen3-moe": (
        Case(settings("qwen3_moe", ALIGNED, ALIGNED_EXPERTS, head_dim=128, norm_topk_prob=True, rope_theta=1e6)),
        "Qwen3MoeForCausalLM", "--outtype bf16",
    ),
    # Three value heads to each key head, in this and the next.
    "qwen3-next": (
        Case(settings("qwen3_next", checkpoints.AWKWARD_NEXT)), "Qwen3NextForCausalLM", "--outtype bf16 --no-mtp",
    ),
    "qwen3.5": (
        Case(multimodal(settings("qwen3_5_text", AWKWARD_HYBRID, tie_word_embeddings=True))),
        "Qwen3_5ForConditionalGeneration", "--outtype bf16 --no-mtp",
    ),
    "qwen3.6": (
        Case(multimodal(
            settings("qwen3_5_moe_text", AWKWARD_HYBRID, AWKWARD_EXPERTS, shared_expert_intermediate_size=45)
        )),
        "Qwen3_5MoeForConditionalGeneration", "--outtype bf16 --no-mtp --fuse-gate-up-exps",
    ),
    # The mixture of NVIDIA's release, which the converter keeps, with its scales.
    "qwen3.6-nvfp4": (
        Case(
            multimodal(settings(
                "qwen3_5_moe_text", ALIGNED_HYBRID, ALIGNED_EXPERTS, shared_expert_intermediate_size=128,
                num_hidden_layers=2, full_attention_interval=2,
            )),
            quantized={
                r"\.layers\..*attn.*(_proj|qkv|_z)": quantizers.fp8_tensor,
                r"\.layers\..*mlp.*_proj|lm_head": quantizers.nvfp4_modelopt,
            },
            quantization={"quant_method": "modelopt", "quant_algo": "NVFP4"},
        ),
        "Qwen3_5MoeForConditionalGeneration", "--outtype auto --no-mtp",
    ),
    "flash-next": (
        Case(multimodal(settings("qwen4_exp_text", AWKWARD_FLASH, ple_layer_ids=[3]))),
        "Qwen4ExpForConditionalGeneration", "--outtype bf16 --no-mtp",
    ),
    "flash-next-fp8-table": (
        Case(multimodal(settings("qwen4_exp_text", checkpoints.ALIGNED_FLASH)), fp8_table=True),
        "Qwen4ExpForConditionalGeneration", "--outtype auto --no-mtp --split-max-tensors 50",
    ),
    "gpt-oss": (
        Case(
            settings(
                "gpt_oss", checkpoints.PUBLISHED_GPT_OSS, hidden_size=160, intermediate_size=96, sliding_window=19,
                num_local_experts=5, num_experts_per_tok=2,
            ),
            quantized={"experts.*_proj": quantizers.mxfp4_gpt_oss}, quantization={"quant_method": "mxfp4"},
        ),
        "GptOssForCausalLM", "--outtype bf16",
    ),
}
# fmt: on


@pytest.fixture(scope="module")
def converted(tmp_path_factory, smollm2):
    """The folder that has a folder with each case's GGUF, and the reference models by case."""
    torch.set_num_threads(1)
    sources, out = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("模型 with spaces")
    jobs, references = [[smollm2, "--outtype", "bf16", "--outfile", out / "SmolLM2-BF16.gguf"]], {}
    for name, (case, architecture, flags) in CASES.items():
        references[name] = checkpoints.build(case, sources / name)
        # The converter marks Flash-Next's sparse layers only under a transformers that does not know the model.
        unknown = {"model_type": "unknown"} if name == "flash-next" else {}
        tiny.configure(sources / name, architectures=[architecture], **unknown)
        (out / name).mkdir()
        jobs.append([sources / name, *flags.split(), "--outfile", out / name / "model.gguf"])
    llama_cpp.convert(jobs)
    config = sources / "flash-next/config.json"
    config.write_text(config.read_text().replace('"unknown"', '"qwen4_exp"'))
    (out / "sources").symlink_to(sources)
    return out, references


def assert_matches(path, references, allowance):
    prompt = random.Random(1).choices(range(checkpoints.VOCABULARY), k=135)
    flags = ("--served-model-name", "tiny", "--num-tokens", 512, *FLAGS)
    with serve(*flags, model=path, expect="ok") as server:
        ids, decoded = generate(server, prompt)
        echoed = echo(server, ids)
    taken = (range(len(ids) - 1), ids[1:])
    exact, rounded = (checkpoints.logprobs(references[t], ids[:-1])[taken] for t in (torch.float32, torch.bfloat16))
    errors = [mean(distances(echoed, exact)), mean(distances(decoded, exact[-NEW_TOKENS:]))]
    allowed = allowance * mean(distances(rounded.tolist(), exact))
    print(f"mean errors in prefill and decode: {errors}; allowed {allowed:.6f}")
    assert max(errors) <= allowed


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers_on_the_source(converted, name):
    out, references = converted
    # Of a sharded set, this is the last shard.
    assert_matches(max((out / name).iterdir()), references[name], ALLOWANCE)


@pytest.mark.parametrize("name", [name for name in CASES if name != "gemma4-nvfp4"])
def test_spillway_writes_what_the_converter_does(converted, tmp_path, name):
    out, _ = converted
    conversions.convert(out / "sources" / name, tmp_path, "gguf-f32")
    conversions.assert_same_gguf(tmp_path.glob("*.gguf"), (out / name).iterdir())


def within(whole, folder):
    """A copy of a multimodal model around a folder's language model, which transformers cannot give a head."""
    whole, decoder = copy.deepcopy(whole), transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    whole.model.language_model, whole.config.text_config = decoder, decoder.config
    whole.lm_head.weight.data = load_file(folder / "model.safetensors")["lm_head.weight"]
    return whole


def nested(whole, folder):
    """A folder's language model, whose published names transformers takes only within the multimodal one."""
    config = whole.config.to_dict() | {"text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    checkpoints.write_weights(folder, {f"language_model.{name}": tensor.clone() for name, tensor in tensors.items()})
    return type(whole).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


@pytest.mark.parametrize("name", CASES)
def test_transformers_loads_what_spillway_makes_of_a_gguf(converted, tmp_path, name):
    out, references = converted
    conversions.convert(out / name, tmp_path, "bf16", "--tensor-type", ".=f32")
    ids = random.Random(1).choices(range(checkpoints.VOCABULARY), k=70)
    source = references[name][torch.float32]
    wrap = {"muse-glimmer": within, "minimax-m3": nested}.get(name)
    models = (wrap(source, tmp_path) if wrap else conversions.load(tmp_path), source)
    torch.testing.assert_close(*(checkpoints.logprobs(model, ids) for model in models), rtol=0, atol=2e-3)


def test_an_ngram_table_may_have_a_tensor_for_each_head(converted, tmp_path):
    out, references = converted
    source = out / "flash-next/model.gguf"
    fields = gguf.GGUFReader(source).fields
    starts, sizes = (fields[f"qwen4exp.ple.head_{key}"].contents() for key in ("offsets", "vocab_sizes"))

    def split(name, rows):
        if name != "per_layer_token_embd.weight":
            return {name: rows}
        return {f"ple_ngram_embd.{head}.weight": rows[start:][: sizes[head]] for head, start in enumerate(starts)}

    assert_matches(gguf_files.rewritten(source, tmp_path / "split.gguf", split), references["flash-next"], ALLOWANCE)


def test_the_first_qwen3_next_files_keep_the_fused_projection(converted, tmp_path):
    """Their converter stored `in_proj_qkvz` unchanged, as `ssm_in`."""
    out, references = converted
    layers = references["qwen3-next"][torch.float32].model.layers

    def fuse(name, rows):
        if ".attn_gate." in name:
            weight = layers[int(name.split(".")[1])].linear_attn.in_proj_qkvz.weight.detach()
            return {name.replace("attn_gate", "ssm_in"): weight.bfloat16().view(torch.uint8).numpy()}
        return {} if ".attn_qkv." in name else {name: rows}

    fused = gguf_files.rewritten(out / "qwen3-next/model.gguf", tmp_path / "fused.gguf", fuse)
    assert_matches(fused, references["qwen3-next"], ALLOWANCE)


def random_matrix(kind, shape, size, seeded):
    """Random blocks of a type whose values are near `size` in magnitude, with no knowledge of where its scales lie."""
    cols, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = seeded.integers(0, 256, (8000, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        misses = np.abs(np.log(np.abs(gguf.quants.dequantize(blocks, kind)).mean(1) / size))
    fitting = blocks[np.argsort(misses)[:50]]
    return seeded.choice(fitting, shape[0] * shape[1] // cols).reshape(shape[0], -1)


def test_every_block_type_matches_transformers_on_the_dequantized_weights(converted, tmp_path):
    """The gguf package lacks TQ3_1S, and random NVFP4 needs its scale, which another case covers."""
    out, references = converted
    names = (
        "Q8_0 Q6_K Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS "
        "IQ1_M IQ1_S TQ1_0 TQ2_0"
    )
    kinds = [gguf.GGMLQuantizationType[name] for name in names.split()]
    models = {dtype: copy.deepcopy(model) for dtype, model in references["qwen3"].items()}
    to_gguf, seeded = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 4), np.random.default_rng(0)
    writer = gguf.GGUFWriter(tmp_path / "mixed.gguf", "qwen3")
    for key, field in gguf.GGUFReader(out / "qwen3/model.gguf").fields.items():
        if key.startswith(("qwen3.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, weight in models[torch.float32].state_dict().items():
        stored = to_gguf.get_name(name, [".weight"])
        if weight.dim() == 1 or not kinds:
            writer.add_tensor(stored, weight.numpy())
            continue
        kind = kinds.pop(0)
        blocks = random_matrix(kind, weight.shape, weight.abs().mean().item(), seeded)
        writer.add_tensor(stored, blocks, raw_dtype=kind)
        for model in models.values():
            model.state_dict()[name].copy_(torch.from_numpy(gguf.quants.dequantize(blocks, kind)))
    assert not kinds
    gguf_files.finish(writer)
    assert_matches(tmp_path / "mixed.gguf", models, ALLOWANCE)


def test_smollm2_passes_its_golden_record_and_chats_as_its_safetensors_do(converted, server):
    golden = ROOT / "tests/golden"
    body = {"messages": [{"role": "user", "content": "Say hi. 你好  123"}], "temperature": 0, "max_tokens": 60}
    with serve(model=converted[0] / "SmolLM2-BF16.gguf", expect="ok") as ours:
        command = [sys.executable, golden / "check_golden.py", str(ours.port), golden / "smollm2-135m.json"]
        subprocess.run([*command, "--streams", "2"], check=True)
        found, wanted = (side.post("/v1/chat/completions", body).json() for side in (ours, server))
    assert found["model"] == "SmolLM2-BF16"
    assert (found["choices"], found["usage"]) == (wanted["choices"], wanted["usage"])


def test_a_tensor_that_would_be_ignored_is_refused(tmp_path):
    path = gguf_files.tiny(tmp_path / "model.gguf", extra=("blk.0.attn_q_norm.weight",))
    with serve(model=path, expect="unavailable") as server:
        assert "tensor blk.0.attn_q_norm.weight has no place" in server.health()["workers"][0]["reason"]
