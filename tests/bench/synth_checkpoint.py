#!/usr/bin/env python3
"""Write a random-weight checkpoint with the exact shape and storage of Qwen3.6-35B-A3B-FP8.

It is for speed and memory measurements where the published weights cannot be had. Its text is
noise. Any engine that reads the published checkpoint reads this one, so engines can be compared
on identical bytes. Needs torch, safetensors and tokenizers; about a minute on a GPU host.

    synth_checkpoint.py OUT_DIR [--shape NAME] [--format fp8|nvfp4] [--layers N] [--experts N] [--skew S]
                                [--ngram-rows N]

`--shape qwen3-30b-a3b` writes Qwen3-30B-A3B-FP8's shape instead: softmax attention in all 48 layers,
128 experts and no shared one. `--format nvfp4` stores the same weights as NVIDIA's Qwen3.6-35B-A3B-NVFP4
does: experts and the head in NVFP4, and other projections in FP8 with one scale each.

`--shape qwen3.8-flash-next` takes 2.6 GB a layer in FP8 and 1.5 GB in NVFP4. The n-gram table is FP8, and takes
2,560 bytes for each of `--ngram-rows`: 51 GB at the published 20 million.

This is the `plain` workload. synth_text.py turns it into `text`, which has an MTP head and realistic routing.

Routing: every embedding shares one common direction of length `--skew`, which makes some experts
more popular than others. The default puts an LRU cache of 37% of the experts near the 84% hit rate
published for the real model; 0 gives near-uniform routing, the worst case. This popularity never
shifts, as a real model's does, so choose cache policies on a real model's routing, not on this.
Sample at temperature 1: greedy decoding of random weights can loop, and a loop always hits.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import synth_flash_next as flash
import synth_quantize as quantize
from synth_blocks import (
    TRUNK,
    VOCAB,
    Hybrid,
    Json,
    Pack,
    attention_projections,
    bf16,
    hybrid_blocks,
    hybrid_config,
    layer_type,
    matrices,
    mixture,
    normal,
    norms,
    quantization,
)
from synth_quantize import DEVICE, HEAD, Tensors

HIDDEN, HEADS, VALUE_HEADS, EXPERT_WIDTH = 2048, 16, 32, 512
QWEN3_6, QWEN3_6_SIZES = "qwen3.6-35b-a3b", Hybrid(HIDDEN, HEADS, VALUE_HEADS, EXPERT_WIDTH, top_k=8)
FLASH_NEXT = "qwen3.8-flash-next"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"
QWEN3_VOCAB, QWEN3_EXPERT_WIDTH = 151936, 768
QWEN3_HEADS, QWEN3_KV_HEADS, QWEN3_HEAD_DIM = 32, 4, 128


@dataclass(frozen=True)
class Shape:
    """A published model. `layer` takes an index and `config` a layer count, each before the expert count."""

    layers: int
    experts: int
    vocab: int
    trunk: str
    hidden: int
    #: What comes between the last layer and the head.
    last: Callable[[], Tensors]
    layer: Callable[[Pack, int, int], Tensors]
    config: Callable[[int, int], Json]


def qwen3_6_layer(pack: Pack, index: int, experts: int) -> Tensors:
    at = f"{TRUNK}.layers.{index}"
    return {
        **hybrid_blocks(pack, at, layer_type(index), experts, QWEN3_6_SIZES),
        **norms([f"{at}.input_layernorm", f"{at}.post_attention_layernorm"], HIDDEN, mean=0),
    }


def qwen3_layer(pack: Pack, index: int, experts: int) -> Tensors:
    at, queries = f"model.layers.{index}", QWEN3_HEADS * QWEN3_HEAD_DIM
    return {
        **attention_projections(pack, f"{at}.self_attn", HIDDEN, queries, QWEN3_KV_HEADS * QWEN3_HEAD_DIM, queries),
        **norms([f"{at}.self_attn.q_norm", f"{at}.self_attn.k_norm"], QWEN3_HEAD_DIM, mean=1),
        **mixture(pack, f"{at}.mlp", HIDDEN, experts, QWEN3_EXPERT_WIDTH, shared=False),
        **norms([f"{at}.input_layernorm", f"{at}.post_attention_layernorm"], HIDDEN, mean=1),
    }


def ends(pack: Pack, shape: Shape, skew: float) -> Tensors:
    embedding = bf16(normal(shape.vocab, shape.hidden, std=1.0).add_(normal(1, shape.hidden, std=skew)))
    return {
        f"{shape.trunk}.embed_tokens.weight": embedding,
        **shape.last(),
        **matrices(pack, [HEAD], shape.vocab, shape.hidden),
    }


def modelopt_quantization(names: list[str]) -> Json:
    """One entry for each quantized module, where all of a layer's routed experts count as one."""
    algorithms: Json = {"input_scale": {"quant_algo": "FP8"}}
    algorithms["weight_scale_2"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    leaves = (name.rsplit(".", 1) for name in names)
    modules = {re.sub(r"(?<=\.experts)\..*", "", at): algorithms[leaf] for at, leaf in leaves if leaf in algorithms}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": modules}


def qwen3_config(layers: int, experts: int) -> Json:
    return {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "transformers_version": "4.51.0",
        "torch_dtype": "bfloat16", "hidden_act": "silu", "hidden_size": HIDDEN, "vocab_size": QWEN3_VOCAB,
        "rms_norm_eps": 1e-6, "num_hidden_layers": layers, "max_position_embeddings": 40960, "rope_theta": 1e6,
        "num_attention_heads": QWEN3_HEADS, "num_key_value_heads": QWEN3_KV_HEADS, "head_dim": QWEN3_HEAD_DIM,
        "attention_bias": False, "intermediate_size": 6144, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": QWEN3_EXPERT_WIDTH,
        "norm_topk_prob": True, "eos_token_id": 0, "tie_word_embeddings": False,
        "quantization_config": quantization(["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(layers))]),
    }  # fmt: skip


SHAPES = {
    QWEN3_6: Shape(
        40,
        256,
        VOCAB,
        TRUNK,
        HIDDEN,
        partial(norms, [f"{TRUNK}.norm"], HIDDEN, 0),
        qwen3_6_layer,
        partial(hybrid_config, sizes=QWEN3_6_SIZES),
    ),
    "qwen3-30b-a3b": Shape(
        48, 128, QWEN3_VOCAB, "model", HIDDEN, partial(norms, ["model.norm"], HIDDEN, 1), qwen3_layer, qwen3_config
    ),
    FLASH_NEXT: Shape(48, 512, VOCAB, TRUNK, flash.SIZES.hidden, flash.last_mix, flash.layer, flash.config),
}


def write_tokenizer(out: Path, size: int) -> None:
    """Token N is the word `tN`, so a client can write a prompt of an exact length."""
    vocab = {"<eos>": 0, "<unk>": 1} | {f"t{i}": i for i in range(2, size)}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(out / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "chat_template": CHAT_TEMPLATE,
    }
    (out / "tokenizer_config.json").write_text(json.dumps(settings))


def parts(shape: Shape, pack: Pack, layers: int, experts: int, skew: float) -> Iterator[Tensors]:
    """Each layer's tensors, and then the rest. The weights do not depend on `pack`."""
    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.set_num_threads(1)  # the host only copies small tensors; more threads just spin
    yield from (shape.layer(pack, index, experts) for index in range(layers))
    yield ends(pack, shape, skew)


def options(description: str | None, formats: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--format", choices=formats, default=formats[0])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--skew", type=float, default=1.1)
    return parser


def main() -> None:
    packs = {"fp8": quantize.fp8_blocks, "nvfp4": quantize.modelopt}
    parser = options(__doc__, list(packs))
    parser.add_argument("--shape", choices=SHAPES, default=QWEN3_6)
    parser.add_argument("--ngram-rows", type=int, default=flash.NGRAM_ROWS)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    layers, experts = args.layers or shape.layers, args.experts or shape.experts
    args.out.mkdir(parents=True, exist_ok=True)

    config, pack = shape.config(layers, experts), packs[args.format]
    files, count = parts(shape, pack, layers, experts, args.skew), layers + 1
    if args.shape == FLASH_NEXT:
        torch.manual_seed(1)
        config["text_config"]["ngram_vocab_size_base"] = args.ngram_rows
        more = flash.table(args.ngram_rows) if layers > 1 else []
        files, count = chain(files, more), count + len(more)

    shard_of: dict[str, str] = {}
    with ThreadPoolExecutor(4) as writers:
        writes = []
        for index, tensors in enumerate(files):
            shard = f"model-{index + 1:05}-of-{count:05}.safetensors"
            shard_of |= dict.fromkeys(tensors, shard)
            writes.append(writers.submit(save_file, tensors, args.out / shard, {"format": "pt"}))
        for write in writes:
            write.result()
    (args.out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    if args.format == "nvfp4":
        config["quantization_config"] = modelopt_quantization(list(shard_of))
    (args.out / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(args.out, shape.vocab)


if __name__ == "__main__":
    main()
