"""Stores a matrix, or a stack of them, in each quantized form of safetensors.

These need only torch, so that any host can serve what they write. test_quantizers.py holds them against the
producers' own code. Scales differ widely, so that a value read with another's scale shows.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

BLOCK = 128
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
#: The tensors to store, by what their names add to the matrix's, and the float32 values that they stand for.
Stored = tuple[dict[str, torch.Tensor], torch.Tensor]
Quantizer = Callable[[torch.Tensor], Stored]


def scattered(*shape: int) -> torch.Tensor:
    """Exponents from 0 to 5, of which neighbours differ."""
    return (2.3 * torch.arange(math.prod(shape)) % 5).view(shape)


def fp8(weight: torch.Tensor, factors: torch.Tensor, scales: dict[str, torch.Tensor]) -> Stored:
    codes = (weight / factors).to(torch.float8_e4m3fn)
    return {"": codes} | scales, codes.float() * factors


def fp8_block(weight: torch.Tensor, scale_type: torch.dtype = torch.float32, suffix: str = "_scale_inv") -> Stored:
    *stack, rows, cols = weight.shape
    exponents = (weight.abs().max() / 400).log2() + scattered(*stack, -(-rows // BLOCK), -(-cols // BLOCK))
    if scale_type in (torch.uint8, torch.float8_e8m0fnu):
        factors, scales = exponents.ceil().exp2(), (exponents.ceil() + 127).to(torch.uint8).view(scale_type)
    else:
        scales = exponents.exp2().to(scale_type)
        factors = scales.float()
    factors = factors.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :cols]
    return fp8(weight, factors, {suffix: scales})


def fp8_channel(weight: torch.Tensor) -> Stored:
    scales = (weight.abs().max() / 400 * scattered(*weight.shape[:-1], 1).exp2()).bfloat16()
    return fp8(weight, scales.float(), {"_scale": scales})


def per_matrix(weight: torch.Tensor, largest_code: float) -> torch.Tensor:
    return weight.abs().amax((-2, -1)) / largest_code * (1 + 7 * torch.rand(weight.shape[:-2]))


def fp8_tensor(weight: torch.Tensor) -> Stored:
    scale = per_matrix(weight, 448)
    return fp8(weight, scale[..., None, None], {"_scale": scale})


def fp4(weight: torch.Tensor, factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Packed codes and their values, given a factor for each group of columns."""
    factors = factors.repeat_interleave(weight.shape[-1] // factors.shape[-1], -1)
    steps = torch.bucketize((weight / factors).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (steps + 8 * (weight < 0)).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[steps] * weight.sign() * factors


def group_maxima(weight: torch.Tensor, group: int) -> torch.Tensor:
    return weight.unflatten(-1, (-1, group)).abs().amax(-1)


def nvfp4_modelopt(weight: torch.Tensor) -> Stored:
    overall = per_matrix(weight, 6 * 448)
    scales = (group_maxima(weight, 16) / 6 / overall[..., None, None]).to(torch.float8_e4m3fn)
    codes, values = fp4(weight, scales.float() * overall[..., None, None])
    return {"": codes, "_scale": scales, "_scale_2": overall}, values


def nvfp4_compressed(weight: torch.Tensor) -> Stored:
    parts, values = nvfp4_modelopt(weight)
    return {"_packed": parts[""], "_scale": parts["_scale"], "_global_scale": 1 / parts["_scale_2"][..., None]}, values


def mxfp8(weight: torch.Tensor) -> Stored:
    maxima = group_maxima(weight, 32)
    exponents = ((maxima / 448).log2() + scattered(*maxima.shape)).ceil()
    return fp8(weight, exponents.exp2().repeat_interleave(32, -1), {"_scale_inv": (exponents + 127).to(torch.uint8)})


def mxfp4_compressed(weight: torch.Tensor) -> Stored:
    exponents = (group_maxima(weight, 32) / 6).log2().ceil()
    codes, values = fp4(weight, exponents.exp2())
    return {"_packed": codes, "_scale": (exponents + 127).to(torch.uint8)}, values


def mxfp4_gpt_oss(weight: torch.Tensor) -> Stored:
    """Takes and gives values input dimension first, as transformers holds them."""
    parts, values = mxfp4_compressed(weight.mT.contiguous())
    return {"_blocks": parts["_packed"].unflatten(-1, (-1, 16)), "_scales": parts["_scale"]}, values.mT.contiguous()


fp8_block_compressed = partial(fp8_block, suffix="_scale")

#: How compressed-tensors' config describes the weights of each of its forms.
COMPRESSED: dict[Quantizer, dict[str, object]] = {
    fp8_tensor: {"type": "float", "num_bits": 8, "strategy": "tensor"},
    fp8_channel: {"type": "float", "num_bits": 8, "strategy": "channel"},
    fp8_block_compressed: {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [BLOCK, BLOCK]},
    nvfp4_compressed: {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    mxfp4_compressed: {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
}
