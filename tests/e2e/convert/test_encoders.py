"""The blocks that `spillway convert` writes, against other quantizers' of the same values."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file
from safetensors.torch import load_file

import tiny
from harness import run

ROWS, COLS = 256, 256
# llama.cpp's RMS error over the RMS of `heavy_tails`, from `ggml_quantize_chunk` of ggml 0.12.0.
LLAMA_CPP_ERRORS = {
    Type.Q2_K: 0.34265, Type.Q3_K: 0.18298, Type.Q4_K: 0.08650, Type.Q5_K: 0.04391, Type.Q6_K: 0.02317,
    Type.IQ4_NL: 0.09302, Type.IQ4_XS: 0.09410,
}  # fmt: skip


def heavy_tails():
    return (0.02 * np.random.RandomState(0).standard_t(4, (ROWS, COLS))).astype(np.float32)


def awkward():
    """Rows of many sizes, of ties between codes and between peaks, of equal values and of zeros."""
    values = heavy_tails() * np.logspace(-5, 4, ROWS, dtype=np.float32)[:, None]
    for row, reach in enumerate([12, 15, 16, 31, 32, 254] * 4):
        values[row] = np.random.RandomState(row).randint(-reach, reach + 1, COLS) / 4
        values[row, ::32] = reach / 4
    values[30], values[31], values[32] = 0, 0.3, -7
    return values


def converted(folder, values, kind, *flags):
    """Converts a Llama of one layer that has the values as its `o_proj`."""
    source = tiny.write(folder / "source")
    sizes = {"hidden_size": COLS, "intermediate_size": ROWS, "num_hidden_layers": 1}
    tiny.configure(source, model_type="llama", tie_word_embeddings=True, **sizes)
    layer = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    tensors = {f"layers.0.{name}": heavy_tails() for name in layer} | {"embed_tokens": heavy_tails()}
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    tensors |= {name: np.ones(COLS, np.float32) for name in norms} | {"layers.0.self_attn.o_proj": values}
    save_file({f"model.{name}.weight": tensor for name, tensor in tensors.items()}, source / "model.safetensors")
    result = run("convert", "--model", source, "--out", folder / "out", "--format", kind, *flags)
    assert result.returncode == 0, result.stderr
    return folder / "out"


def gguf_rows(folder, values, kind):
    out = converted(folder, values, "q8_0", "--tensor-type", f"attn_output={kind.name}")
    (tensor,) = (it for it in gguf.GGUFReader(next(out.glob("*.gguf"))).tensors if "attn_output" in it.name)
    assert tensor.tensor_type == kind
    return tensor.data


@pytest.mark.parametrize("kind", ["BF16", "F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"])
def test_the_bytes_are_those_of_the_gguf_package(kind, tmp_path):
    found = gguf_rows(tmp_path, awkward(), Type[kind])
    np.testing.assert_array_equal(found.view(np.uint8), gguf.quants.quantize(awkward(), Type[kind]).view(np.uint8))


@pytest.mark.parametrize("kind", LLAMA_CPP_ERRORS, ids=lambda kind: kind.name)
def test_k_types_lose_no_more_than_llama_cpp(kind, tmp_path):
    values = heavy_tails()
    found = gguf.quants.dequantize(gguf_rows(tmp_path, values, kind), kind)
    assert np.linalg.norm(found - values) / np.linalg.norm(values) <= LLAMA_CPP_ERRORS[kind]


def stored(folder):
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return {name.rpartition(".")[2]: tensor for name, tensor in tensors.items() if "o_proj" in name}


def test_fp8_rounds_as_torch_does(tmp_path):
    found, values = stored(converted(tmp_path, awkward(), "fp8-block")), torch.from_numpy(awkward())
    scales = values.abs().view(2, 128, 2, 128).amax((1, 3)) / 448
    assert torch.equal(found["weight_scale_inv"], scales)
    wanted = (values / torch.kron(scales, torch.ones(128, 128))).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(found["weight"].view(torch.uint8), wanted.view(torch.uint8))
