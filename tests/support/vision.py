"""Small seeded vision models with their published chat templates and transformers' processors.

A tower's heads are 24 or 72 wide and its MLP 100, so that both are padded as the published ones are. Token N is the
byte N.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import chat_templates
import checkpoints
import scripted
from checkpoints import Json, settings

QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = ["<bos>", "<turn|>", "<|image>", "<image|>", "<|image|>", "<|turn>", "<|channel>", "<channel|>"]
PATCH = 8
# fmt: off
QWEN_TOWER = {
    "depth": 2, "hidden_size": 192, "intermediate_size": 100, "num_heads": 8, "patch_size": PATCH,
    "num_position_embeddings": 25, "deepstack_visual_indexes": [],
}
GEMMA_TOWER = {
    "num_hidden_layers": 2, "hidden_size": 288, "intermediate_size": 100, "num_attention_heads": 4, "head_dim": 72,
    "num_key_value_heads": 4, "patch_size": PATCH, "position_embedding_size": 840, "standardize": True,
}
QWEN3_VL = checkpoints.ALIGNED | {
    "num_hidden_layers": 3, "head_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [16, 9, 7]},
}
# fmt: on


def qwen(text: Json, **tower: Any) -> Json:
    text = text | {"max_position_embeddings": 2048}
    ids = {"vision_start_token_id": 258, "vision_end_token_id": 259, "image_token_id": 260, "video_token_id": 261}
    vision = QWEN_TOWER | {"out_hidden_size": text["hidden_size"]} | tower
    return checkpoints.multimodal(text) | ids | {"vision_config": vision}


def gemma() -> Json:
    config = checkpoints.gemma4(checkpoints.ALIGNED_GEMMA, checkpoints.GEMMA_EXPERTS, max_position_embeddings=2048)
    return config | {"vision_config": GEMMA_TOWER, "boi_token_id": 258, "eoi_token_id": 259, "image_token_id": 260}


HYBRID, EXPERTS = checkpoints.ALIGNED_HYBRID, checkpoints.ALIGNED_EXPERTS
#: Each model's config, and the name of its chat template.
MODELS = {
    "qwen3.5": (qwen(settings("qwen3_5_text", checkpoints.AWKWARD_HYBRID)), "qwen3_5_think"),
    "qwen3.6": (qwen(settings("qwen3_5_moe_text", HYBRID, EXPERTS, shared_expert_intermediate_size=128)), "qwen3_6"),
    "flash-next": (qwen(settings("qwen4_exp_text", checkpoints.ALIGNED_FLASH)), "qwen3_8"),
    "qwen3-vl": (qwen(settings("qwen3_vl_text", QWEN3_VL), deepstack_visual_indexes=[0, 1]), "qwen3_vl"),
    "qwen3-vl-moe": (
        qwen(
            settings("qwen3_vl_moe_text", QWEN3_VL, EXPERTS, moe_intermediate_size=64), deepstack_visual_indexes=[0, 1]
        ),
        "qwen3_vl",
    ),
    "gemma4": (gemma(), "gemma4"),
}


@dataclass
class Miniature:
    folder: Path
    processor: Any
    #: transformers' model in float32 and in bfloat16.
    references: dict[torch.dtype, Any]

    def inputs(self, *parts: str | Image.Image) -> Any:
        return inputs(self.processor, *parts)


def inputs(processor: Any, *parts: str | Image.Image) -> Any:
    """What transformers makes of a user's message."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False, padding=False)


def logprobs(model: Any, prompt: Any, reply: list[int]) -> torch.Tensor:
    """Row i holds the log-probabilities in the place of `reply[i]`."""
    more = torch.tensor([reply[:-1]])
    tails = {"input_ids": more, "attention_mask": torch.ones_like(more), "mm_token_type_ids": torch.zeros_like(more)}
    whole = {name: torch.cat([value, tails[name]], 1) if name in tails else value for name, value in prompt.items()}
    with torch.no_grad():
        return model(**whole, use_cache=False).logits[0, -len(reply) :].float().log_softmax(-1)


def randomize(model: Any, usual: Any = checkpoints.randomize) -> None:
    """Has a patch's position count as much as its pixels."""
    usual(model)
    for name, tensor in model.state_dict().items():
        if "pos_embed" in name or "position_embedding" in name:
            tensor.normal_()
        elif name.endswith("patch_embed.proj.weight"):
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.uniform_(0.5, 9)


def write_processor(folder: Path, is_gemma: bool, template: str, small: bool) -> Any:
    tokens = GEMMA_TOKENS if is_gemma else QWEN_TOKENS
    named = {"boi_token": tokens[2], "eoi_token": tokens[3], "image_token": tokens[4]} if is_gemma else {}
    named |= {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa") if is_gemma}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=scripted.byte_tokenizer(["<think>", "</think>"], tokens),
        **{"bos_token": tokens[0], "eos_token": tokens[1], "extra_special_tokens": named, "chat_template": template},
    )
    tokenizer.add_tokens([f"w{index}" for index in range(len(tokenizer), checkpoints.VOCABULARY)])
    tokenizer.save_pretrained(folder)
    # The processors of videos need torchvision.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if is_gemma:
            images = transformers.Gemma4ImageProcessorPil(patch_size=PATCH, max_soft_tokens=70 if small else 280)
            processor = transformers.Gemma4Processor(None, images, tokenizer, None, chat_template=template)
        else:
            size = {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}
            size = size if small else {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}
            images = transformers.Qwen2VLImageProcessorPil(patch_size=PATCH, size=size)
            processor = transformers.Qwen3VLProcessor(images, tokenizer, None, chat_template=template)
    images.save_pretrained(folder)
    return processor


def build(name: str, folder: Path, small: bool = True) -> Miniature:
    """Unless `small`, images have the published limits on their size."""
    config, template = MODELS[name]
    with mock.patch.object(checkpoints, "randomize", randomize):
        references = checkpoints.build(checkpoints.Case(config, memory_layout=name == "qwen3-vl-moe"), folder)
    if name == "qwen3-vl-moe":
        stored = load_file(folder / "model.safetensors")
        as_published = {
            key: value.mT.contiguous() if ".experts." in key else value.clone() for key, value in stored.items()
        }
        checkpoints.write_weights(folder, as_published)
    architectures = [type(references[torch.float32]).__name__]
    (folder / "config.json").write_text(json.dumps(config | {"architectures": architectures}))
    return Miniature(
        folder, write_processor(folder, name == "gemma4", chat_templates.source(template), small), references
    )
