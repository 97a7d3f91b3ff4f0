"""Stores a matrix in each INT4 layout. test_int4.py holds these against the layouts' own libraries."""

from dataclasses import dataclass
from typing import Any

import torch

from quantizers import Stored


def words(nibbles: torch.Tensor, order: tuple[int, ...] = tuple(range(8))) -> torch.Tensor:
    """Packs the last dimension, which is padded to whole words."""
    padded = torch.nn.functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8))
    return (padded.unflatten(-1, (-1, 8))[..., order] << 4 * torch.arange(8)).sum(-1).int()


@dataclass(frozen=True)
class Int4:
    """A quantizer. `layout` is `awq`, `gptq`, `gptq_v2` or `pack-quantized`, and a `group` of -1 is a whole row."""

    layout: str
    group: int = 128
    symmetric: bool = False
    dtype: torch.dtype = torch.float16

    def __call__(self, weight: torch.Tensor) -> Stored:
        *leading, cols = weight.shape
        groups = torch.arange(cols) // (cols if self.group == -1 else self.group)
        grid = (*leading, int(groups[-1]) + 1)
        # Neighbours differ widely, so that a value read with another's scale or zero point shows.
        scales = (weight.std() * (0.2 + 0.4 * torch.rand(grid))).to(self.dtype)
        zeros = torch.full(grid, 8) if self.symmetric else torch.randint(int(self.layout == "gptq"), 16, grid)
        factors, offsets = scales.float()[..., groups], zeros[..., groups]
        codes = (weight / factors + offsets).round().clamp(0, 15)
        if self.layout == "pack-quantized":
            parts = {"_packed": words(codes), "_scale": scales, "_shape": torch.tensor(weight.shape)}
            parts |= {} if self.symmetric else {"_zero_point": words(zeros.mT).mT}
        elif self.layout == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {".qweight": words(codes.T, order), ".qzeros": words(zeros.T, order), ".scales": scales.T}
        else:
            stored = words(zeros.T - int(self.layout == "gptq"))
            parts = {".qweight": words(codes).T, ".qzeros": stored, ".scales": scales.T, ".g_idx": groups.int()}
        return {name: part.contiguous() for name, part in parts.items()}, (codes - offsets) * factors

    def settings(self) -> dict[str, Any]:
        """config.json's `quantization_config`."""
        common = {"bits": 4, "group_size": self.group}
        if self.layout == "awq":
            return common | {"quant_method": "awq", "version": "gemm", "zero_point": True}
        if self.layout != "pack-quantized":
            return common | {"quant_method": "gptq", "sym": self.symmetric, "checkpoint_format": self.layout}
        weights = {"type": "int", "num_bits": 4, "symmetric": self.symmetric}
        weights |= {"strategy": "channel"} if self.group == -1 else {"strategy": "group", "group_size": self.group}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": self.layout, "config_groups": groups}
