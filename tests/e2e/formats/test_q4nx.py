"""Q4NX as `convert` writes it and as `serve` reads it, against the numpy implementation in tests/support/q4nx.py."""

import copy
import json
import random
import shutil

import numpy
import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import heads
import q4nx
from completions import echo
from device import ALLOWANCE, FLAGS
from harness import run, serve
from hub_checks import check_hub_id
from q4nx import Q4_1, Q4_K, Q8_0

# Neither the vocabulary nor the rows of `down_proj` fill their last tiles, and value heads share key heads.
SIZES = {
    "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
    "linear_key_head_dim": 32, "linear_value_head_dim": 64, "intermediate_size": 288, "tie_word_embeddings": True,
}  # fmt: skip
CASE = checkpoints.Case(checkpoints.multimodal(checkpoints.settings("qwen3_5_text", checkpoints.ALIGNED_HYBRID, SIZES)))
HEADS = SIZES["num_attention_heads"]
ALPHA, BETA, OUT = (f"model.layers.0.linear_attn.ssm_{part}_proj.weight" for part in ("alpha", "beta", "out"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A checkpoint's folder, its tensors as Q4NX arranges them, and transformers' models of it."""
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("source")
    references = checkpoints.build(CASE, folder)
    tensors = load_file(folder / "model.safetensors")
    head = heads.tensors(heads.attach(copy.deepcopy(references[torch.float32])))
    checkpoints.write_weights(folder, {name: tensor.clone() for name, tensor in tensors.items()} | head)
    return folder, q4nx.rearranged(load_file(folder / "model.safetensors"), HEADS), references


def published(floats, p):
    return {name: q4nx.stored(name, tensor, p) for name, tensor in floats.items()}


def convert(model, out, *flags):
    done = run("convert", "--model", model, "--out", out, *flags)
    assert done.returncode == 0, done.stderr
    return out


def values(tensor, p, shape):
    return q4nx.decode(tensor, p)[: shape[0], : shape[1]] if tensor.dtype == torch.int8 else tensor.float()


@pytest.mark.parametrize("p", [16, 32])
def test_convert_writes_what_the_formulas_describe(source, tmp_path, p):
    folder, floats, _ = source
    flags = ("--format", "q4nx", *(("--q4nx-order", "p32") if p == 32 else ()))
    out = convert(folder, tmp_path / "out", *flags)
    found, wanted = load_file(out / "model.q4nx"), published(floats, p)
    assert {name: (it.dtype, it.shape) for name, it in found.items()} == {
        name: (it.dtype, it.shape) for name, it in wanted.items()
    }
    for name, exact in floats.items():
        ours, theirs = ((values(it[name], p, exact.shape) - exact).norm() for it in (found, wanted))
        assert ours <= 1.02 * theirs + 1e-6 * exact.norm(), name
    assert not q4nx.decode(found["model.layers.0.mlp.down_proj.weight"], p)[:, 288:].any()
    assert json.loads((out / "config.json").read_text())["hidden_size"] == 256
    assert json.loads((out / "tokenizer_config.json").read_text())["eos_token_id"] == [0]

    # GGUF has the value heads in another order, and the norms and the decay as Q4NX has them.
    gguf = convert(folder, tmp_path / "gguf", "--format", "gguf-f32", "--no-verify")
    plan = json.loads(run("convert", "--model", gguf, "--format", "q4nx", "--dry-run", "--json").stdout)
    rule = ("--dry-run", "--tensor-type", "mtp=q8_0")
    run("convert", "--model", folder, *flags, *rule).assert_mistake("Q4NX has no draft head")
    assert "mtp.fc.weight" in {tensor["name"] for tensor in plan["omitted"]}
    again = load_file(convert(gguf, tmp_path / "again", *flags, "--no-verify") / "model.q4nx")
    assert again.keys() == found.keys()
    for name, tensor in found.items():
        torch.testing.assert_close(again[name], tensor, rtol=1e-6, atol=0, msg=name)


def without_twins(floats, p):
    """Only the codes of the Q8_0 tiles tell the order."""
    return {name: tensor for name, tensor in published(floats, p).items() if "bf16" not in name}


def four_bits_only(floats, p):
    tensors = without_twins(floats, p)
    return {
        name: q4nx.quantize(floats[name], Q4_1, p) if it.dtype == torch.int8 else it for name, it in tensors.items()
    }


def latest(floats, p):
    """No embedding beside a tied head, plain and transposed alpha and beta, and Q4_K tiles, here with random codes."""
    tensors = without_twins(floats, p)
    del tensors["model.embed_tokens.weight"]
    tensors |= {
        name.replace(".bf16", ""): it.T.contiguous().bfloat16() for name, it in floats.items() if "bf16" in name
    }
    tiles = numpy.random.default_rng(0).integers(0, 256, (9, 1, Q4_K), numpy.uint8)
    # Powers of two keep the products of scales exact.
    steps = 2.0 ** (-15 - numpy.arange(32) % 2)
    tiles[..., 4608:] = q4nx.to_bf16(numpy.concatenate([steps, -8 * steps]))
    return tensors | {"model.layers.0.mlp.up_proj.weight": torch.from_numpy(tiles).view(torch.int8)}


def from_q4_0(floats, p):
    """Signed codes, and no offsets."""
    tensors, name = published(floats, p), "model.layers.1.mlp.gate_proj.weight"
    tensors[name][..., 512:1024] = 0
    return tensors


def restored(tensors, floats, p):
    """What the tensors stand for in transformers, as a function of its name and its parameter."""
    shapes = {name: tensor.shape for name, tensor in floats.items()}
    found = {name: values(tensor, p, shapes[name]) for name, tensor in tensors.items()}
    found.setdefault("model.embed_tokens.weight", found["lm_head.weight"])

    def undo(name, parameter):
        name = q4nx.stored_name(name)
        tensor = found.get(name.replace("weight", "bf16.weight"), found[name])
        if name.endswith("ssm_a"):
            return (-tensor).log()
        if "conv1d" in name:
            return tensor.T[:, None]
        if ".q_proj" in name:
            return tensor.unflatten(0, (2, HEADS, -1)).transpose(0, 1).flatten(0, 2)
        if "norm" in name and "ssm_norm" not in name:
            return tensor - 1
        return tensor.T if tensor.shape[1:] != parameter.shape[1:] else tensor[: len(parameter)]

    return undo


def exact_model(reference, undo):
    reference.lm_head.weight = torch.nn.Parameter(reference.lm_head.weight.clone())
    for name, parameter in reference.named_parameters():
        if "visual" not in name:
            parameter.data.copy_(undo(name, parameter))
    return reference


@pytest.mark.parametrize(("variant", "p"), [(published, 16), (published, 32), (latest, 32)])
def test_serving_matches_transformers(source, tmp_path, variant, p):
    folder, floats, references = source
    tensors = variant(floats, p)
    ids = random.Random(1).choices(range(checkpoints.VOCABULARY), k=70)
    model = q4nx.write(tmp_path, tensors, folder)
    with serve("--served-model-name", "tiny", *FLAGS, model=model / "model.q4nx" if p == 32 else model) as server:
        found = torch.tensor(echo(server, ids))
    exact, rounded = (
        checkpoints.logprobs(exact_model(references[dtype], restored(tensors, floats, p)), ids[:-1])[range(69), ids[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (found - exact).abs().mean() <= ALLOWANCE * (rounded - exact).abs().mean()


@pytest.mark.parametrize("p", [16, 32])
@pytest.mark.parametrize("variant", [without_twins, four_bits_only, from_q4_0])
def test_the_order_is_found_from_the_data(source, tmp_path, variant, p):
    folder, floats, _ = source
    tensors = variant(floats, p)
    out = convert(q4nx.write(tmp_path / "in", tensors, folder), tmp_path / "out", "--format", "bf16", "--no-verify")
    undo = restored(tensors, floats, p)
    for name, tensor in load_file(out / "model.safetensors").items():
        torch.testing.assert_close(tensor.float(), undo(name, tensor), rtol=2**-8, atol=1e-6, msg=name)


def test_rows_that_end_within_a_block(tmp_path):
    case = checkpoints.Case(checkpoints.settings("qwen3_5_text", checkpoints.AWKWARD_HYBRID))
    checkpoints.build(case, tmp_path / "source")
    out = convert(tmp_path / "source", tmp_path / "out", "--format", "q4nx", "--tensor-type", "_proj=q8_0")
    back = load_file(convert(out, tmp_path / "back", "--format", "bf16", "--no-verify") / "model.safetensors")
    for name, tensor in load_file(tmp_path / "source/model.safetensors").items():
        error = back[name.replace("language_model.", "")].float() - tensor.float()
        assert error.norm() < 0.02 * tensor.float().norm(), name


def biased(tensors):
    return {name: torch.cat([it[..., :512], 0 * it[..., :512], it[..., 512:]], -1) for name, it in eight_bits(tensors)}


def early(tensors):
    return {name: torch.zeros(len(it), 2 * it.shape[1], Q4_1, dtype=torch.int8) for name, it in eight_bits(tensors)}


def eight_bits(tensors):
    return ((name, tensor) for name, tensor in tensors.items() if tensor.shape[-1] == Q8_0)


def rescaled(tensors):
    tiles = tensors[BETA].clone()
    tiles[..., :512] = (tiles[..., :512].view(torch.bfloat16) * 1.05).view(torch.int8)
    return {BETA: tiles}


def shrunk(tensors):
    """Every row is about 35% off, which 4 bits would excuse in one."""
    return {BETA: q4nx.quantize(0.66 * tensors[BETA.replace(".weight", ".bf16.weight")].float(), Q4_1, 16)}


def noise(tensors):
    tiled = {name: tensor.clone() for name, tensor in tensors.items() if tensor.dtype == torch.int8}
    for tensor in tiled.values():
        tensor[..., 512 if tensor.shape[-1] == Q8_0 else 1024 :] = 17
    return tiled | {name: None for name in tensors if "bf16" in name}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (biased, ["9216", "512 bytes of bias", "convert the original"]),
        (early, ["old Q8_0 layout", "5120", "convert the original"]),
        (lambda tensors: {OUT: early(tensors)[OUT]}, [OUT, "old Q8_0 layout"]),
        (lambda tensors: {OUT: tensors[OUT][..., :8000].contiguous()}, [OUT, "8000", "8704"]),
        (lambda tensors: {OUT: tensors[OUT][1:]}, [OUT, "[7, 1, 8704]", "[8, 1, 8704]"]),
        (lambda tensors: {ALPHA: tensors[BETA].clone()}, [ALPHA, "both element orders"]),
        (rescaled, [BETA, "differs from its copy"]),
        (shrunk, [BETA, "differs from its copy"]),
        (noise, ["two element orders equally"]),
    ],
)
def test_other_layouts_are_refused_with_the_reason(source, tmp_path, change, words):
    folder, floats, _ = source
    tensors = published(floats, 16)
    tensors = {name: tensor for name, tensor in (tensors | change(tensors)).items() if tensor is not None}
    run("inspect", q4nx.write(tmp_path, tensors, folder)).assert_mistake(*words)


def test_qwen3_is_not_taken_for_qwen3_5(source, tmp_path):
    folder, floats, _ = source
    checkpoints.build("qwen3-tied", tmp_path / "qwen3")
    done = run("convert", "--model", tmp_path / "qwen3", "--format", "q4nx", "--dry-run")
    done.assert_mistake("dense Qwen3.5", "this is qwen3")
    model = q4nx.write(tmp_path / "mislabelled", published(floats, 16), folder)
    shutil.copy(tmp_path / "qwen3/config.json", model)
    run("inspect", model).assert_mistake('model_type is "qwen3"', "the weights are Qwen3.5's")


def test_attention_biases_are_refused(tmp_path):
    config = checkpoints.settings("qwen3_5_text", checkpoints.ALIGNED_HYBRID, SIZES, attention_bias=True)
    checkpoints.build(checkpoints.Case(config), tmp_path)
    run("convert", "--model", tmp_path, "--format", "q4nx", "--dry-run").assert_mistake("attention_bias", "no place")


def test_the_generic_split_pattern_is_replaced_by_qwens(source, tmp_path):
    folder, floats, _ = source
    model = q4nx.write(tmp_path / "in", published(floats, 16), folder)
    generic = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = json.loads((model / "tokenizer.json").read_text()) | {"pre_tokenizer": generic}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    out = convert(model, tmp_path / "out", "--format", "bf16", "--no-verify")
    split, _ = json.loads((out / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"]
    assert r"[\p{L}\p{M}]+|\p{N}|" in split["pattern"]["Regex"]


@pytest.mark.parametrize("build", q4nx.PUBLISHED)
def test_the_published_shapes(tmp_path, build):
    sizes, _ = q4nx.PUBLISHED[build]
    q4nx.write_sparse(tmp_path, checkpoints.multimodal(checkpoints.settings("qwen3_5_text", sizes)))
    checkpoints.write_tokenizer(tmp_path)
    q4nx.check_plan(tmp_path, build)


def test_a_hub_id_is_downloaded(source, tmp_path):
    folder, floats, _ = source
    check_hub_id(q4nx.write(tmp_path / "model", published(floats, 32), folder), tmp_path)
