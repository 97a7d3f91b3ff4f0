"""INT4 checkpoints keep exactly the values that their own libraries decode, and what is not supported is named."""

import json
import random
import runpy
from statistics import mean

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file

import checkpoints
import llama_cpp
import packages
import tiny
from checkpoints import ALIGNED, ALIGNED_EXPERTS, ALIGNED_HYBRID, Case, settings
from completions import NEW_TOKENS, distances, echo, generate
from conversions import convert, read_gguf
from device import ALLOWANCE, FLAGS
from harness import run, serve
from int4 import Int4

AUTOAWQ = "0.2.7.post3", "02e09d71ca961ca131ac9963a2635fe8c34eb52d6b6a104b8574056aef8f2efe"
MODULE, STORED = "model.layers.0.mlp.down_proj", "blk.0.ffn_down.weight"
PACKED, BF16 = "pack-quantized", torch.bfloat16
HIDDEN = 96


def llama(folder, quantizer, cols=384, change=None):
    """Writes a Llama of one layer with one quantized matrix. Returns that one's tensors and its values."""
    tiny.write(folder)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": cols, "num_hidden_layers": 1, "num_local_experts": None}
    described = {"architectures": ["LlamaForCausalLM"], "quantization_config": quantizer.settings()}
    tiny.configure(folder, model_type="llama", tie_word_embeddings=True, num_experts_per_tok=None, **sizes, **described)
    torch.manual_seed(0)
    rows = {f"layers.0.self_attn.{part}_proj": HIDDEN for part in "qkvo"} | {"embed_tokens": tiny.VOCABULARY}
    rows |= {f"layers.0.mlp.{part}_proj": cols for part in ("gate", "up")}
    tensors = {f"model.{name}.weight": 0.1 * torch.randn(count, HIDDEN) for name, count in rows.items()}
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    tensors |= {f"model.{name}.weight": torch.ones(HIDDEN) for name in norms}
    parts, values = quantizer(0.1 * torch.randn(HIDDEN, cols))
    parts = {(suffix[1:] if suffix[0] == "." else f"weight{suffix}"): part for suffix, part in parts.items()}
    parts |= change(parts) if change else {}
    tensors |= {f"{MODULE}.{leaf}": part.contiguous() for leaf, part in parts.items() if part is not None}
    save_file(tensors, folder / "model.safetensors")
    return parts, values


def decoded(folder, kind="gguf-f32", *flags):
    """The type that the matrix is held in, and its values after conversion."""
    out = folder.with_name(f"{folder.name}-{kind}")
    report = convert(folder, out, kind, *flags)
    (held,) = (tensor["from"] for tensor in report["tensors"] if tensor["name"] == STORED)
    return held, read_gguf(out.glob("*.gguf"))[1][STORED]


@pytest.mark.parametrize(
    ("quantizer", "held"),
    [
        (Int4(PACKED, 128, symmetric=True, dtype=BF16), "int4-g128"),
        (Int4(PACKED, 32, symmetric=True, dtype=BF16), "int4-sym"),
        (Int4(PACKED, 32, symmetric=True), "int4-g32"),
        (Int4(PACKED, 64, dtype=BF16), "int4-g32"),
        (Int4(PACKED, -1), "int4-g128"),
    ],
    ids=str,
)
def test_pack_quantized_is_what_compressed_tensors_decodes(tmp_path, quantizer, held):
    parts, _ = llama(tmp_path / "model", quantizer)
    scheme = QuantizationScheme(**quantizer.settings()["config_groups"]["group_0"])
    stored = parts | {"weight_scale": parts["weight_scale"].float()}
    wanted = BaseCompressor.get_value_from_registry(PACKED).decompress(stored, scheme)["weight"]
    found = decoded(tmp_path / "model")
    assert found[0] == held and np.array_equal(found[1], wanted)


@pytest.mark.parametrize("quantizer", [Int4("awq"), Int4("awq", 32, dtype=BF16)], ids=str)
def test_awq_is_what_autoawq_decodes(tmp_path, quantizer):
    home = packages.unpacked(f"autoawq-{AUTOAWQ[0]}", f"autoawq=={AUTOAWQ[0]}", AUTOAWQ[1], "awq/utils/", ("packing",))
    dequantize = runpy.run_path(str(home / "packing_utils.py"))["dequantize_gemm"]
    parts, _ = llama(tmp_path / "model", quantizer)
    wanted = dequantize(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, quantizer.group).T
    assert np.array_equal(decoded(tmp_path / "model")[1], wanted)


def test_gptq_is_what_llama_cpps_converter_decodes(tmp_path):
    """The last has a short group at the end of each row."""
    cases = [(Int4("gptq", symmetric=True), 384), (Int4("gptq", 32), 384), (Int4("gptq_v2", -1), 384)]
    folders = [tmp_path / str(number) for number in range(4)]
    for folder, (quantizer, cols) in zip(folders, [*cases, (Int4("gptq_v2"), 352)], strict=True):
        llama(folder, quantizer, cols)
    llama_cpp.convert([[folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"] for folder in folders])
    for folder in folders:
        assert np.array_equal(decoded(folder)[1], read_gguf([folder.with_suffix(".gguf")])[1][STORED]), folder


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}


@pytest.mark.parametrize(
    ("layout", "file", "said"),
    [
        ("gptq", None, AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
        ("gptq_v2", None, AUTO_ROUND | {"packing_format": "auto_round"}),
        ("awq", None, AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("gptq", None, {"quant_method": "gptq", "bits": 4, "desc_act": True, "static_groups": True}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_the_settings_say_which_layout_it_is(tmp_path, layout, file, said):
    """AutoRound's scales may be negative, and AutoGPTQ stores a bias of zeros where the model has none."""
    folder = tmp_path / "model"
    _, values = llama(folder, Int4(layout), change=lambda it: {"scales": -it["scales"], "bias": torch.zeros(HIDDEN)})
    tiny.configure(folder, quantization_config=None if file else said)
    if file:
        (folder / file).write_text(json.dumps(said))
    assert np.array_equal(decoded(folder)[1], -values)


def test_conversion_to_gguf_keeps_the_codes_and_passes_verification(tmp_path):
    _, values = llama(tmp_path / "symmetric", Int4("gptq", symmetric=True))
    assert np.array_equal(decoded(tmp_path / "symmetric", "q4_0")[1], values)
    parts, values = llama(tmp_path / "awq", Int4("awq"))
    # Only the product of the zero point and the scale is rounded, to f16.
    limit = 15 * parts["scales"].max().item() * 2**-11
    np.testing.assert_allclose(decoded(tmp_path / "awq", "q4_1")[1], values, rtol=0, atol=limit)
    done = run("convert", "--model", tmp_path / "awq", "--out", tmp_path / "plain", "--format", "bf16")
    assert done.returncode == 0, done.stderr
    assert torch.equal(load_file(next(tmp_path.glob("plain/*.safetensors")))[f"{MODULE}.weight"], values.bfloat16())
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())


@pytest.mark.parametrize(
    ("layout", "change", "words"),
    [
        ("gptq", lambda it: {"qweight": it["qweight"].repeat(2, 1)}, ["qweight", "8-bit"]),
        ("awq", lambda it: {"qweight": it["qweight"][:, :6]}, ["qweight", "2-bit"]),
        (PACKED, lambda it: {"weight_packed": it["weight_packed"].repeat(1, 2)}, ["weight_packed", "8-bit"]),
        ("gptq", lambda it: {"g_idx": it["g_idx"].flip(0)}, ["g_idx", "desc_act"]),
        (PACKED, lambda _: {"weight_g_idx": torch.arange(384).int() % 3}, ["weight_g_idx", "actorder"]),
        ("awq", lambda _: {"qzeros": None}, ["qzeros", "missing"]),
        ("awq", lambda it: {"scales": it["scales"].repeat(8, 1)}, ["scales", "24 groups"]),
        ("gptq", lambda it: {"scales": it["scales"].index_fill(1, torch.tensor(17), torch.nan)}, ["NaN for row 17"]),
        ("gptq", lambda _: {"bias": torch.ones(HIDDEN)}, ["down_proj.bias", "no place"]),
    ],
)
def test_a_tensor_that_cannot_be_kept_is_named(tmp_path, layout, change, words):
    llama(tmp_path / "model", Int4(layout), change=change)
    done = run("convert", "--model", tmp_path / "model", "--out", tmp_path / "out", "--format", "f16", "--no-verify")
    assert done.returncode != 0 and all(word in done.stderr for word in words), done.stderr


MOE = settings("qwen3_moe", ALIGNED, ALIGNED_EXPERTS, head_dim=128, norm_topk_prob=True)
SERVED = {
    "awq experts": (MOE, Int4("awq"), {}),
    "gptq hybrid": (settings("qwen3_5_text", ALIGNED_HYBRID), Int4("gptq", 32), {}),
    "fused symmetric experts": (MOE, Int4(PACKED, 32, symmetric=True, dtype=BF16), {"memory_layout": True}),
    "gemma's experts": (checkpoints.CASES["gemma4-moe"].config, Int4("awq", 64), {"quantized_apart": True}),
    # Its experts' rows end in a short group.
    "nemotron": (checkpoints.nemotron(checkpoints.ALIGNED_NEMOTRON), Int4("gptq"), {}),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_served_model_matches_transformers(tmp_path, name):
    config, quantizer, layout = SERVED[name]
    torch.set_num_threads(1)
    quantized = {r"^(?!.*vision).*\.layers\..*(_proj|in_proj_qkv|in_proj_z)": quantizer}
    case = Case(config, quantized=quantized, quantization=quantizer.settings(), shards=2, **layout)
    references = checkpoints.build(case, tmp_path)
    with serve("--served-model-name", "tiny", "--num-tokens", 1024, *FLAGS, model=tmp_path, expect="ok") as server:
        ids, decoding = generate(server, random.Random(1).choices(range(checkpoints.VOCABULARY), k=120))
        echoed = echo(server, ids)
    taken = (range(len(ids) - 1), ids[1:])
    exact, rounded = (checkpoints.logprobs(references[it], ids[:-1])[taken] for it in (torch.float32, BF16))
    errors = [mean(distances(echoed, exact)), mean(distances(decoding, exact[-NEW_TOKENS:]))]
    print(f"mean errors in prefill and decode: {errors}")
    assert max(errors) <= ALLOWANCE * mean(distances(rounded.tolist(), exact))
