"""FTW folders from FreeToken's own writer are served, and those of `convert` load in FreeToken."""

import functools
import json
import random
import shutil
from dataclasses import replace

import numpy
import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import freetoken_package
import quantizers
from checkpoints import ALIGNED, ALIGNED_EXPERTS, ALIGNED_FLASH, ALIGNED_HYBRID, Case, multimodal, settings
from completions import echo
from device import ALLOWANCE, FLAGS
from freetoken_package import NEW, OLD
from harness import run, serve
from hub_checks import assert_as_for_a_copy, check_hub_id
from mock_hub import MODEL

INDEX = "freetoken_weight.json"
TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = ALIGNED_HYBRID | TWO_LAYERS | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS = ALIGNED_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128}
FLASH = ALIGNED_FLASH | HYBRID | EXPERTS | {"layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
UNQUANTIZED = ["lm_head", "*in_proj_a", "*in_proj_b", "*mlp.gate", "*shared_expert_gate", "*visual*"]
MOE = multimodal(settings("qwen3_5_moe_text", HYBRID, EXPERTS))


def named(config, architecture):
    return config | {"architectures": [architecture]}


def modelopt(case, layers):
    """`layers` gives the algorithm of each module that the case quantizes."""
    layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "with_input_scale": False}
    return replace(case, quantization=mixed | {"quantized_layers": layers})


def in_layers(modules, algorithm):
    return {f"model.language_model.layers.{module}": algorithm for module in modules}


FP8 = checkpoints.block_fp8(torch.bfloat16)
FP8["quantization"] |= {"modules_to_not_convert": UNQUANTIZED}
MIXERS = [f"0.linear_attn.{part}" for part in ("in_proj_qkv", "in_proj_z", "out_proj")]
MIXERS += [f"1.self_attn.{part}_proj" for part in "qkvo"]
ROUTED = [f"{layer}.mlp.experts" for layer in range(2)]
SHARED = [f"{layer}.mlp.shared_expert.{part}_proj" for layer in range(2) for part in ("gate", "up", "down")]
# fmt: off
CASES = {
    "qwen2": Case(named(settings("qwen2", ALIGNED), "Qwen2ForCausalLM")),
    "qwen3-moe": Case(named(settings("qwen3_moe", ALIGNED, EXPERTS, head_dim=64), "Qwen3MoeForCausalLM")),
    "qwen3.5": Case(named(
        multimodal(settings("qwen3_5_text", HYBRID, tie_word_embeddings=True)), "Qwen3_5ForConditionalGeneration",
    )),
    "qwen3.6-fp8": Case(named(MOE, "Qwen3_5MoeForConditionalGeneration"), **FP8),
    # The mixture of NVIDIA's release.
    "qwen3.6-nvfp4": modelopt(
        Case(named(MOE, "Qwen3_5MoeForConditionalGeneration"), quantized={
            r"\.layers\..*attn.*(_proj|qkv|_z)": quantizers.fp8_tensor,
            r"\.layers\..*mlp.*_proj|lm_head": quantizers.nvfp4_modelopt,
        }),
        in_layers(MIXERS, "FP8") | in_layers(ROUTED + SHARED, "W4A16_NVFP4") | {"lm_head": "W4A16_NVFP4"},
    ),
    "flash-next": modelopt(
        Case(
            named(multimodal(settings("qwen4_exp_text", FLASH)), "Qwen4ExpForConditionalGeneration"), fp8_table=True,
            quantized={r"\.experts\..*_proj": quantizers.nvfp4_modelopt},
        ),
        in_layers(ROUTED, "W4A16_NVFP4"),
    ),
}
# fmt: on


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a case's folder and reference models."""
    torch.set_num_threads(1)

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        references = checkpoints.build(CASES[name], folder)
        # The old version finds NVFP4 experts only through an index.
        homes = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return folder, references

    return build


@pytest.fixture(scope="module")
def freetoken():
    with freetoken_package.process(OLD) as old, freetoken_package.process(NEW) as new:
        yield {OLD: old, NEW: new}


@pytest.fixture(scope="module")
def theirs(built, freetoken, tmp_path_factory):
    """Gives the folder that a version of FreeToken makes of a case. Its shards are smaller than some tensors."""

    @functools.cache
    def write(version, name, **options):
        out = tmp_path_factory.mktemp("ftw")
        freetoken[version].submit(freetoken_package.convert, built(name)[0], out, shard_limit=2**18, **options).result()
        return out

    return write


def convert(model, out, *flags):
    done = run("convert", "--model", model, "--out", out, *flags)
    assert done.returncode == 0, done.stderr
    return out


def tensors(folder):
    index = json.loads((folder / INDEX).read_text())
    stream = b"".join((folder / shard["file"]).read_bytes() for shard in index["shards"])

    def read(entry):
        data = numpy.frombuffer(stream, numpy.uint8, entry["nbytes"], entry["global_off"])
        return torch.from_numpy(data.copy()).view(getattr(torch, entry["dtype"])).reshape(entry["shape"])

    return {entry["name"]: read(entry) for entry in index["tensors"] if "visual" not in entry["name"]}


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.6-fp8", "qwen3.6-nvfp4", "flash-next"])
def test_serving_matches_transformers(built, theirs, name):
    ids = random.Random(1).choices(range(checkpoints.VOCABULARY), k=70)
    with serve("--served-model-name", "tiny", *FLAGS, model=theirs(NEW, name)) as server:
        found = torch.tensor(echo(server, ids))
    exact, rounded = (checkpoints.logprobs(model, ids[:-1])[range(69), ids[1:]] for model in built(name)[1].values())
    assert (found - exact).abs().mean() <= ALLOWANCE * (rounded - exact).abs().mean()


@pytest.mark.parametrize(
    ("version", "name", "options"),
    [
        (NEW, "qwen2", {}),
        (NEW, "qwen3.5", {}),
        (OLD, "qwen3.5", {}),
        (OLD, "qwen3.6-fp8", {}),
        (OLD, "qwen3.6-nvfp4", {}),
        (OLD, "qwen3-moe", {"moe_backend": "fused"}),
        (OLD, "qwen3.6-fp8", {"moe_backend": "fused"}),
    ],
)
def test_either_version_converts_back_to_its_source(built, theirs, tmp_path, version, name, options):
    """The old one rounds the norms as it adds 1 to them, and NVFP4's global scales to float16."""
    found, wanted = (
        load_file(convert(model, tmp_path / side, "--format", "bf16", "--no-verify") / "model.safetensors")
        for side, model in {"found": theirs(version, name, **options), "wanted": built(name)[0]}.items()
    )
    wanted = {key.replace("language_model.", ""): tensor for key, tensor in wanted.items() if "visual" not in key}
    assert found.keys() == wanted.keys()
    for key, tensor in wanted.items():
        is_rounded = version == OLD and ("norm" in key or name.endswith("nvfp4"))
        rtol, atol = (2**-7, 2**-7 * ("norm" in key)) if is_rounded else (0, 0)
        torch.testing.assert_close(found[key].float(), tensor.float(), rtol=rtol, atol=atol, msg=key)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2", ["ftw-bf16"]),
        ("qwen3-moe", ["ftw-bf16"]),
        ("qwen3.5", ["ftw-bf16"]),
        ("qwen3.6-fp8", ["ftw-fp8-block"]),
        ("flash-next", ["ftw-nvfp4", "--tensor-type", "_attn.*_proj|shared_expert=bf16"]),
    ],
)
def test_convert_writes_the_tensors_that_freetoken_does(built, theirs, freetoken, tmp_path, name, flags):
    ours = convert(built(name)[0], tmp_path / "out", "--format", *flags)
    freetoken[NEW].submit(freetoken_package.load, ours).result()
    found, wanted = tensors(ours), tensors(theirs(NEW, name))
    assert found.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert found[key].dtype == tensor.dtype or key.endswith("dt_bias"), key
        assert torch.equal(found[key].double(), tensor.double()), key


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5", "flash-next"])
@pytest.mark.parametrize("kind", ["fp8-block", "nvfp4"])
def test_freetoken_loads_what_convert_quantizes(built, freetoken, tmp_path, name, kind):
    ours = convert(built(name)[0], tmp_path / "out", "--format", f"ftw-{kind}")
    freetoken[NEW].submit(freetoken_package.load, ours).result()
    assert tensors(ours)["model.layers.1.self_attn.qkv_proj.weight"].element_size() == 1


def edited(folder, copy, change):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    index = json.loads((copy / INDEX).read_text())
    (copy / INDEX).write_text(json.dumps(index | change(index)))
    return copy


def test_banks_that_hold_all_layers(built, theirs, tmp_path):
    """The first files had one entry for each bank."""
    folder = theirs(NEW, "qwen3.6-nvfp4")
    stored = tensors(folder)
    banks = {key.partition("#")[0] for key in stored if "#" in key}
    flat = {bank: torch.cat([stored[f"{bank}#L0000{n}"].view(torch.uint8) for n in (0, 1)]).numpy() for bank in banks}

    def flatten(index):
        entries, start, end = [it for it in index["tensors"] if it["kind"] == "weight"], *[index["total_bytes"]] * 2
        for bank, data in flat.items():
            first = next(it for it in index["tensors"] if it["name"] == f"{bank}#L00000")
            entries.append(first | {"name": bank, "shape": [8, *first["shape"][1:]], "global_off": end})
            entries[-1]["nbytes"], end = data.size, end + data.size
        (tmp_path / "flat/more.ftw").write_bytes(b"".join(data.tobytes() for data in flat.values()))
        more = {"file": "more.ftw", "global_off": start, "nbytes": end - start}
        return {"tensors": entries, "shards": [more, *index["shards"]]}

    models = {"a": folder, "b": edited(folder, tmp_path / "flat", flatten)}
    one, other = (convert(model, tmp_path / out, "--format", "bf16", "--no-verify") for out, model in models.items())
    assert (one / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: {"quant_format": "nvfp4_marlin"}, ["nvfp4_marlin", "Marlin", "Triton"]),
        (lambda _: {"layer_quant_formats": ["nvfp4", "nvfp4_b12x"]}, ["nvfp4_b12x", "FlashInfer"]),
        (lambda _: {"quant_format": "mxfp4_triton"}, ["mxfp4_triton", "not supported"]),
        (lambda _: {"version": 2}, ["version is 2"]),
        (lambda index: {"shards": index["shards"][1:]}, ["in no shard"]),
        (lambda index: {"shards": [index["shards"][0] | {"file": "../x.ftw"}]}, ["outside the model's folder"]),
        (lambda index: {"shards": [index["shards"][0] | {"nbytes": 2**30}]}, ["freetoken-00000.ftw", "truncated"]),
        (lambda index: {"tensors": index["tensors"][:-1]}, ["layers.1.mlp.experts.0.down_proj", "missing"]),
    ],
)
def test_other_layouts_and_damage_are_refused_by_name(theirs, tmp_path, change, words):
    run("inspect", edited(theirs(NEW, "qwen3.6-nvfp4"), tmp_path, change)).assert_mistake(*words)


def test_norms_that_contradict_the_index_are_refused(theirs, tmp_path):
    added = edited(theirs(OLD, "qwen3.5"), tmp_path / "added", lambda _: {"layer_quant_formats": None})
    lacking = shutil.copytree(theirs(NEW, "qwen3.5"), tmp_path / "lacking")
    index = json.loads((lacking / INDEX).read_text())
    del index["layer_quant_formats"]
    (lacking / INDEX).write_text(json.dumps(index))
    for folder in (added, lacking):
        run("inspect", folder).assert_mistake("layers.0.input_layernorm.weight", "off by 1")


def test_a_folder_that_was_made_from_gguf_is_refused(theirs, tmp_path):
    shutil.copy(theirs(NEW, "qwen2") / INDEX, tmp_path)
    (tmp_path / "source_metadata.gguf").write_bytes(b"GGUF")
    run("inspect", tmp_path).assert_mistake("converted from a GGUF file")


def test_a_hub_id_is_downloaded(theirs, tmp_path):
    check_hub_id(theirs(NEW, "flash-next"), tmp_path)


def test_a_hub_id_is_inspected_from_its_index(theirs, hub):
    shutil.copytree(theirs(NEW, "qwen3.6-nvfp4"), hub.folder)
    assert_as_for_a_copy(hub, MODEL)
    assert INDEX in hub.reach() and not any(name.endswith(".ftw") for name in hub.reach())
