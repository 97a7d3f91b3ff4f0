"""What `spillway convert` writes, as transformers, compressed-tensors and the gguf package read it.

test_gguf.py, test_gguf_heads.py and test_gguf_tokenizers.py hold it against llama.cpp's converter.
"""

import copy
import functools
import json
import re
import shutil

import gguf
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

import checkpoints
import heads
from checkpoints import ALIGNED, ALIGNED_FLASH, GPT_OSS, Case, multimodal, settings
from conversions import convert, load, read_gguf
from harness import run, serve

CASES = checkpoints.CASES | {
    "flash-next": Case(multimodal(settings("qwen4_exp_text", ALIGNED_FLASH, vocab_size=320))),
    "gpt-oss-aligned": Case(settings("gpt_oss", ALIGNED, GPT_OSS, intermediate_size=128)),
}
# The maximum error relative to a matrix of normal values, from the formats' step sizes. bfloat16 keeps 8 bits.
ERRORS = {"bf16": 0.003, "fp8-block": 0.03, "nvfp4": 0.11, "mxfp4": 0.13}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Gives a case's folder, and its parameters in float32."""
    torch.set_num_threads(1)
    home = tmp_path_factory.mktemp("sources")
    return functools.cache(lambda name: (home / name, checkpoints.build(CASES[name], home / name)[torch.float32]))


def error(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-9)).item()


def types(folder):
    (path,) = folder.glob("*.gguf")
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


# fmt: off
@pytest.mark.parametrize(("name", "kind"), [
    ("llama-tied", "nvfp4"), ("llama-tied", "mxfp4"), ("granite", "bf16"),
    ("mixtral-nvfp4", "bf16"), ("mixtral-nvfp4", "mxfp4"), ("gpt-oss-aligned", "bf16"), ("gpt-oss-aligned", "mxfp4"),
    ("flash-next", "fp8-block"), ("qwen3-next-fp8", "bf16"), ("qwen3-next-fp8", "fp8-block"),
    ("flint", "bf16"), ("glm-air", "bf16"), ("glm-air", "fp8-block"), ("gemma4-moe", "bf16"),
    ("minimax-m2-fp8", "fp8-block"), ("muse-glimmer", "bf16"), ("nemotron-nvfp4", "bf16"),
    ("deepseek-v3-fp8", "bf16"), ("deepseek-v3-fp8", "fp8-block"), ("glm-5-fp8", "bf16"),
])
# fmt: on
def test_transformers_loads_the_weights_of_the_source(build, tmp_path, name, kind):
    folder, source = build(name)
    convert(folder, tmp_path, kind)
    wanted, found = source.state_dict(), load(tmp_path).state_dict()
    errors = {key: error(found[key], tensor) for key, tensor in wanted.items()}
    assert max(errors.values()) <= ERRORS[kind], errors
    exact = "norm|gate.weight|e_score|router|visual|embed"
    assert not any(size for key, size in errors.items() if re.search(exact, key))
    size = (tmp_path / "model.safetensors").stat().st_size / sum(tensor.numel() for tensor in wanted.values())
    assert size < {"bf16": 2.1, "fp8-block": 1.6}.get(kind, 1.3)


@pytest.mark.parametrize("kind", ["nvfp4", "fp8-block"])
def test_a_multimodal_result_also_loads_as_a_language_model_alone(build, tmp_path, kind):
    convert(build("qwen3.5-tied")[0], tmp_path, kind)
    wanted, found = load(tmp_path).model.language_model.state_dict(), load(tmp_path, text_only=True).model.state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_compressed_tensors_decodes_nvfp4_experts_beside_fp8(build, tmp_path):
    folder, source = build("flash-next")
    convert(folder, tmp_path, "nvfp4", "--tensor-type", r"self_attn\.._proj=fp8-block")
    config = QuantizationConfig(**json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    stored, wanted, checked = load_file(tmp_path / "model.safetensors"), source.state_dict(), set()
    for module in (name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")):
        (scheme,) = (
            group
            for group in config.config_groups.values()
            if any(target == module or re.match(target.removeprefix("re:") + "$", module) for target in group.targets)
        )
        parts = {name.removeprefix(module + "."): part for name, part in stored.items() if name.startswith(module)}
        found = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
        if expert := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)_proj", module):
            stack, index, side = expert.groups()
            gate, up = wanted[f"{stack}.gate_up_proj"][int(index)].chunk(2)
            values = {"gate": gate, "up": up, "down": wanted[f"{stack}.down_proj"][int(index)]}[side]
            if side == "up":
                assert parts["weight_global_scale"] == stored[f"{stack}.{index}.gate_proj.weight_global_scale"]
        else:
            values = wanted[module + ".weight"]
        assert error(found, values) <= ERRORS["fp8-block" if "self_attn" in module else "nvfp4"], module
        checked.add((scheme.format, bool(expert)))
    assert len(checked) == 3


def test_granite_keeps_its_fused_experts_in_fp8_and_says_who_cannot_load_them(build, tmp_path):
    folder, source = build("granite")
    assert "transformers does not load" in convert(folder, tmp_path, "fp8-block")["notes"][0]
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe.input_linear.weight"
    scales = stored[name + "_scale_inv"].repeat_interleave(128, 1).repeat_interleave(128, 2)
    wanted = source.model.layers[1].block_sparse_moe.experts.gate_up_proj
    assert error(stored[name].float() * scales, wanted) <= ERRORS["fp8-block"]


def test_the_plan_says_that_transformers_cannot_load_gemmas_quantized_experts(build, tmp_path):
    notes = convert(build("gemma4-moe")[0], tmp_path, "mxfp4")["notes"]
    assert any("transformers does not load Gemma" in note for note in notes), notes
    with pytest.raises(AssertionError, match=r"experts\.gate_up_proj"):
        load(tmp_path)


def test_a_matrix_that_has_the_type_already_is_copied(build, tmp_path):
    folder, _ = build("mixtral-nvfp4")
    convert(folder, tmp_path, "nvfp4")
    wanted = {key: it for path in folder.glob("*.safetensors") for key, it in load_file(path).items()}
    found = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(*({key: it.float() for key, it in side.items()} for side in (found, wanted)))


@pytest.mark.parametrize("kind", ["q4_k", "q4_0"])
def test_floors_hold_and_rows_fall_back_as_the_plan_says(build, tmp_path, kind):
    folder, _ = build("flash-next")
    report = convert(folder, tmp_path, kind, "--tensor-type", "attn_v=q8_0", "--tensor-type", f"hc_attn={kind}")
    found, plan = types(tmp_path), {tensor["name"]: tensor for tensor in report["tensors"]}
    assert found == {name: tensor["to"].upper() for name, tensor in plan.items()}
    assert report["bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())
    short = (kind.upper(), "format") if kind == "q4_0" else ("Q5_0", "fallback")
    for pattern, wanted in {
        "hc_(attn|ffn)_inject": ("Q8_0", "floor"),
        "ple_conv1d|ssm_alpha|ssm_beta|ffn_gate_inp|norm": ("F32", "floor"),
        "attn_v": ("Q8_0", "rule"),
        "ffn_down_exps|per_layer_token_embd": short,
        r"^output\.": ("Q6_K", "target"),
        "ffn_up_exps|^token_embd": (kind.upper(), "format"),
    }.items():
        assert {(found[name], plan[name]["cause"]) for name in found if re.search(pattern, name)} == {wanted}, pattern


def test_the_gguf_package_decodes_each_type_close_to_the_source(build, tmp_path):
    folder, _ = build("flash-next")
    bounds = {"q8_0": 0.007, "q6_k": 0.02, "q5_k": 0.04, "q5_1": 0.04, "q5_0": 0.05, "q4_k": 0.08, "q4_1": 0.08}
    modules = ["attn_qkv", "attn_gate", "attn_q", "attn_k", "attn_v", "ffn_gate_exps", "ffn_up_exps"]
    rules = [f"--tensor-type=\\.{module}\\.={kind}" for module, kind in zip(modules, bounds, strict=True)]
    convert(folder, tmp_path / "exact", "gguf-f32")
    convert(folder, tmp_path / "mixed", "q4_0", *rules)
    (_, wanted), (_, found) = (read_gguf((tmp_path / side).iterdir()) for side in ("exact", "mixed"))
    kinds = {name: kind.lower() for name, kind in types(tmp_path / "mixed").items()}
    assert set(kinds.values()) == {*bounds, "q4_0", "f32"}
    for name, kind in kinds.items():
        bound = (bounds | {"q4_0": 0.1, "f32": 0})[kind]
        assert error(torch.tensor(found[name]), torch.tensor(wanted[name])) <= bound, (name, kind)


def test_going_below_a_floor_takes_the_flag(build, tmp_path):
    folder, _ = build("flash-next")
    rule = ("--tensor-type", "hc_ffn_inject|ssm_alpha=q4_0")
    run("convert", "--model", folder, "--dry-run", "--format", "q8_0", *rule).assert_mistake("--allow-below-floor")
    report = convert(folder, tmp_path, "q8_0", *rule, "--allow-below-floor")
    below = {tensor["name"] for tensor in report["tensors"] if tensor["cause"] == "below_floor"}
    assert len(below) == 5 and below == {name for name, kind in types(tmp_path).items() if kind == "Q4_0"}


def test_a_rule_finds_any_member_of_a_tensor_and_says_why_not_a_vision_tower(build):
    plan = ("convert", "--model", build("flash-next")[0], "--dry-run", "--json", "--format")
    for kind, rule, name in [("nvfp4", r"0\.mlp\.experts\.3\.up", "up_proj"), ("ftw-nvfp4", "attn.k_proj", "qkv_proj")]:
        tensors = json.loads(run(*plan, kind, "--tensor-type", f"{rule}=bf16").stdout)["tensors"]
        (ruled,) = (tensor for tensor in tensors if tensor["cause"] == "rule")
        assert name in ruled["name"] and ruled["to"] == "bf16"
    run(*plan, "nvfp4", "--tensor-type", "visual=nvfp4").assert_mistake("model.visual.", "never converted")


def test_a_draft_head_below_a_floor_is_warned_of(build, tmp_path):
    folder, source = build("flash-next")
    heads.store_within(shutil.copytree(folder, tmp_path / "source"), heads.attach(copy.deepcopy(source)))
    rule = ("--tensor-type", r"^mtp\..*block_inject=q4_0", "--allow-below-floor")
    report = convert(tmp_path / "source", tmp_path / "out", "q8_0", *rule)
    below = [tensor["name"] for tensor in report["tensors"] if tensor["cause"] == "below_floor"]
    (warning,) = json.loads(run("inspect", tmp_path / "out", "--json").stdout)["warnings"]
    assert len(below) == 2 and "in 2 of its tensors" in warning and all(name in warning for name in below)


def test_a_setting_that_gguf_would_lose_is_refused(build):
    folder, _ = build("gpt-oss-aligned")
    run("convert", "--model", folder, "--dry-run", "--format", "q8_0").assert_mistake("swiglu_limit")


def test_a_tokenizer_that_gguf_has_no_name_for_is_still_served(build, tmp_path):
    convert(build("llama-tied")[0], tmp_path, "q8_0")
    with serve("--num-tokens", 512, model=tmp_path) as server:
        assert server.post("/tokenize", {"prompt": "t7 t300"}).json()["tokens"] == [7, 300]
