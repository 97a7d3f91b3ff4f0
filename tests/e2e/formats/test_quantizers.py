"""The test checkpoints' quantized tensors mean what their producers' code decodes, and a spoiled one is refused."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import checkpoints
import quantizers
from harness import serve

FORMATS = {
    "fp8 tensor": (quantizers.fp8_tensor, "float-quantized"),
    "fp8 channel": (quantizers.fp8_channel, "float-quantized"),
    "fp8 block": (quantizers.fp8_block_compressed, "float-quantized"),
    "nvfp4": (quantizers.nvfp4_compressed, "nvfp4-pack-quantized"),
    "mxfp4": (quantizers.mxfp4_compressed, "mxfp4-pack-quantized"),
}


def noise(*shape):
    torch.manual_seed(0)
    return torch.randn(shape)


@pytest.mark.parametrize("name", FORMATS)
def test_compressed_tensors_agrees(name):
    quantizer, format_name = FORMATS[name]
    parts, values = quantizer(noise(200, 192))
    stored = {f"weight{suffix}": tensor for suffix, tensor in parts.items()}
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**quantizers.COMPRESSED[quantizer]))
    compressor = BaseCompressor.get_value_from_registry(format_name)
    assert set(stored) == set(compressor.compression_param_names(scheme))
    # Its whole path rounds to bfloat16 twice, so its parts are run in float32 too.
    torch.testing.assert_close(compressor.decompress(stored, scheme)["weight"].float(), values, rtol=2**-7, atol=0)
    codes = unpack_fp4_from_uint8(parts["_packed"], *values.shape) if "_packed" in parts else parts[""]
    scales = decompress_mx_scale(parts["_scale"]) if name == "mxfp4" else parts["_scale"]
    exact = dequantize(codes.float(), scales.float(), args=scheme.weights, global_scale=parts.get("_global_scale"))
    torch.testing.assert_close(exact, values, rtol=1e-6, atol=0)


def test_transformers_agrees_on_gpt_oss():
    parts, values = quantizers.mxfp4_gpt_oss(noise(3, 96, 10))
    assert torch.equal(convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=torch.float32), values)


def test_a_nan_block_scale_is_named_while_loading(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_scale"
    checkpoints.build("ministral-mixed-parts", tmp_path)
    shard = next(path for path in tmp_path.glob("*.safetensors") if name in load_file(path))
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name].view(torch.uint8).view(-1)[1000] = 0x7F
    save_file(tensors, shard)
    with serve(model=tmp_path, expect="unavailable") as server:
        reason = server.health()["workers"][0]["reason"]
    assert all(part in reason for part in (shard.name, name, "NaN", "index 1000")), reason
