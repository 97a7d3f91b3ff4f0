"""A mixture of experts so small that it loads at once and costs next to nothing to run. Writing it needs no torch."""

import json
from pathlib import Path

import numpy
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY, WIDTH, LAYERS, EXPERTS = 256, 64, 2, 4


def write(folder: Path, expert_width: int = WIDTH, seed: int = 0, layers: int = LAYERS) -> Path:
    """Writes a seeded Mixtral in which token N is the word `tN`, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "mixtral", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": expert_width,
        "num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6, "rope_theta": 10000.0,
        "tie_word_embeddings": False, "eos_token_id": 0,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))

    rows = {"model.embed_tokens": VOCABULARY, "lm_head": VOCABULARY}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        rows |= {f"{layer}.self_attn.{part}_proj": WIDTH for part in "qkvo"}
        rows |= {f"{layer}.block_sparse_moe.gate": EXPERTS}
        rows |= {f"{layer}.block_sparse_moe.experts.{n}.w{part}": WIDTH for n in range(EXPERTS) for part in "123"}
    # Weights this large make attention sharp, so that a fault anywhere in the context changes what follows.
    random = numpy.random.default_rng(seed)
    wide = {"w1": (expert_width, WIDTH), "w2": (WIDTH, expert_width), "w3": (expert_width, WIDTH)}
    tensors = {name: random.normal(0, 0.25, wide.get(name[-2:], (count, WIDTH))) for name, count in rows.items()}
    tensors |= {name: numpy.ones(WIDTH) for name in norms}
    stored = {f"{name}.weight": tensor.astype(numpy.float32) for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")

    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, unk_token="t1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def configure(folder: Path, **changes: object) -> None:
    """Sets keys in any checkpoint's config.json."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
