"""Round-to-nearest quantizers for the synthetic checkpoints."""

from collections.abc import Callable

import torch
from torch import Tensor

E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
E2M1_MAX, E4M3_MAX = 6, 448
BLOCK, HEAD, TINY = 128, "lm_head", 1e-30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = dict[str, Tensor]


def in_pieces(quantize: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Quantizes some rows at a time on the device, which bounds the temporaries."""
    rows = values.reshape(-1, values.shape[-1])
    packed = [quantize(piece.to(DEVICE).float()) for piece in rows.split(2**25 // rows.shape[1])]
    return torch.cat(packed).view(*values.shape[:-1], -1)


def joined(rows: Tensor, *fields: Tensor) -> Tensor:
    """Blocks made of `fields`, which have a row for each block, in as many rows as `rows` has."""
    return torch.cat([field.flatten(1).contiguous().view(torch.uint8) for field in fields], 1).view(len(rows), -1)


def rounded(values: Tensor, step: Tensor, max_code: int) -> Tensor:
    return (values / step.float().clamp(min=TINY)).round_().clamp_(0, max_code).to(torch.uint8)


def nvfp4(rows: Tensor) -> Tensor:
    """For values of at most 6 × 448: each row's codes, with even columns in the low nibbles, and then its scales."""
    blocks = rows.view(len(rows), -1, 16)
    sizes = blocks.abs()
    scales = (sizes.amax(2, keepdim=True) / E2M1_MAX).clamp(2**-9, E4M3_MAX).to(torch.float8_e4m3fn)
    codes = torch.bucketize(sizes / scales.float(), rows.new_tensor(E2M1_MIDPOINTS), out_int32=True).to(torch.uint8)
    codes |= (blocks < 0).to(torch.uint8) << 3
    return joined(rows, codes[..., 0::2] | codes[..., 1::2] << 4, scales.view(torch.uint8))


def q8_0(rows: Tensor) -> Tensor:
    blocks = rows.view(-1, 32)
    scale = (blocks.abs().amax(1, keepdim=True) / 127).half()
    return joined(rows, scale, (blocks / scale.float()).round().clamp(-127, 127).to(torch.int8))


def q4_k(rows: Tensor) -> Tensor:
    groups = rows.view(-1, 8, 32)
    minimums = -groups.amin(2, keepdim=True).clamp(max=0)
    wanted = torch.stack([(groups.amax(2, keepdim=True) + minimums) / 15, minimums], 1)
    units = (wanted.amax(2, keepdim=True) / 63).half()
    sixes = rounded(wanted, units, 63)
    scales, minimums = (sixes * units.float()).unbind(1)
    codes = rounded(groups + minimums, scales, 15)
    first, last = sixes.chunk(2, 2)
    nibbles = last[:, 0] & 15 | last[:, 1] << 4
    return joined(rows, units, first | last >> 4 << 6, nibbles, codes[:, 0::2] | codes[:, 1::2] << 4)


def q6_k(rows: Tensor) -> Tensor:
    groups = rows.view(-1, 16, 16)
    wanted = groups.abs().amax(2, keepdim=True) / 31
    unit = (wanted.amax(1, keepdim=True) / 127).half()
    scales = rounded(wanted, unit, 127)
    steps = scales * unit.float()
    codes = rounded(groups + 32 * steps, steps, 63).view(-1, 2, 4, 32)
    low = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
    a, b, c, d = (codes >> 4).unbind(2)
    return joined(rows, low, a | b << 2 | c << 4 | d << 6, scales, unit)


def fp8_blocks(names: list[str], values: Tensor) -> Tensors:
    """A stack of matrices as Qwen's FP8 releases store them."""
    if names == [HEAD]:
        return named(names, weight=values.to(torch.bfloat16))
    blocks = values.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax((2, 4), keepdim=True) / E4M3_MAX).to(torch.bfloat16)
    return named(names, weight=e4m3(blocks / scales.float()).view_as(values), weight_scale_inv=scales[:, :, 0, :, 0])


def modelopt(names: list[str], values: Tensor) -> Tensors:
    """A stack of matrices as NVIDIA's NVFP4 releases store them."""
    scales = torch.linalg.vector_norm(values, torch.inf, (1, 2)) / E4M3_MAX
    if names != [HEAD] and ".mlp." not in names[0]:
        codes = e4m3(values / scales[:, None, None])
        return named(names, weight=codes, weight_scale=scales, input_scale=torch.full_like(scales, 1 / 16))
    scales /= E2M1_MAX
    packed = in_pieces(nvfp4, values.div_(scales[:, None, None]))
    codes, block_scales = packed.tensor_split([values.shape[2] // 2], 2)
    return named(names, weight=codes, weight_scale=block_scales.view(torch.float8_e4m3fn), weight_scale_2=scales)


def e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def named(names: list[str], **stacks: Tensor) -> Tensors:
    """Each module's part of each stack."""
    rows = zip(names, *(stack.contiguous().cpu() for stack in stacks.values()), strict=True)
    return {f"{name}.{leaf}": part for name, *parts in rows for leaf, part in zip(stacks, parts, strict=True)}
