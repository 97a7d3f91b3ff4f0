"""GGUF's block types with random codes, for timing the formats that have no quantizer here."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BlockType:
    gguf_id: int
    columns: int
    size: int
    #: The root mean square of random weights at a scale of 1.
    magnitude: float
    #: Where its f16 scales lie.
    offsets: tuple[int, ...] = (0,)

    def __call__(self, rows: Tensor) -> Tensor:
        """Blocks in place of `rows`, with weights of about their size."""
        count = rows.numel() // self.columns
        blocks = torch.randint(256, (count, self.size), dtype=torch.uint8, device=rows.device)
        # A random sign cancels whatever mean the codes have.
        signs = 2 * torch.randint(2, (count, 1), device=rows.device) - 1
        self.store_scales(blocks, signs * rows.std() / self.magnitude)
        return blocks.view(len(rows), -1)

    def store_scales(self, blocks: Tensor, scales: Tensor) -> None:
        for offset in self.offsets:
            blocks[:, offset : offset + 2] = scales.half().view(torch.uint8)


class Iq1M(BlockType):
    def store_scales(self, blocks: Tensor, scales: Tensor) -> None:
        """The f16 is spread over the top four bits of the last four 16-bit words."""
        nibbles = scales.half().view(torch.int16) >> torch.arange(0, 16, 4, device=scales.device) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4


class Mxfp4(BlockType):
    def store_scales(self, blocks: Tensor, scales: Tensor) -> None:
        blocks[:, :1] = 127 + scales.abs().log2().round()


BLOCK_TYPES = {
    "q4_0": BlockType(2, 32, 18, 4.6),
    "q4_1": BlockType(3, 32, 20, 9.7, (0, 2)),
    "q5_0": BlockType(6, 32, 22, 9.3),
    "q5_1": BlockType(7, 32, 24, 19, (0, 2)),
    "q2_k": BlockType(10, 256, 84, 14, (80, 82)),
    "q3_k": BlockType(11, 256, 110, 43, (108,)),
    "q5_k": BlockType(13, 256, 176, 640, (0, 2)),
    "iq2_xxs": BlockType(16, 256, 66, 54),
    "iq2_xs": BlockType(17, 256, 74, 56),
    "iq3_xxs": BlockType(18, 256, 98, 140),
    "iq1_s": BlockType(19, 256, 50, 7.1),
    "iq4_nl": BlockType(20, 32, 18, 67),
    "iq3_s": BlockType(21, 256, 110, 140),
    "iq2_s": BlockType(22, 256, 82, 56),
    "iq4_xs": BlockType(23, 256, 136, 1300),
    "tq1_0": BlockType(34, 256, 54, 0.82, (52,)),
    "tq2_0": BlockType(35, 256, 66, 1.2, (64,)),
    "q2_0": BlockType(42, 64, 18, 1.2),
    "tq3_1s": BlockType(45, 32, 16, 1, (0, 2)),
    "iq1_m": Iq1M(29, 256, 56, 6.4),
    "mxfp4": Mxfp4(39, 32, 17, 2.9),
}
