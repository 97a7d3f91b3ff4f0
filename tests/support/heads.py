"""Draft heads for the checkpoints of checkpoints.py, made and run by transformers' MtpModel."""

import copy
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHBlock

import checkpoints

# From MtpModel's names to the published ones.
NAMES = {
    "layers.0.mtp_block.": "layers.0.",
    "layers.0.eh_proj.": "fc.",
    "layers.0.enorm.": "pre_fc_norm_embedding.",
    "layers.0.hnorm.": "pre_fc_norm_hidden.",
    "layers.0.post_norm.": "norm.",
    "layers.0.e_proj.": "fc_embedding.",
    "layers.0.h_proj.": "fc_hidden.",
    "layers.0.hyper_connection_mixer.": "hyper_connection_mixer.",
}


# From those to the names in a head that is stored as one more layer, as GLM's is.
IN_LAYER = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}
# The families that store it so.
AS_LAYER = ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v3")


class NemotronHead(torch.nn.Module):
    """MtpModel lacks Nemotron's head. This one has its published layout, and transformers' own blocks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config = copy.deepcopy(model.config)
        self.config.layers_block_type = self.config.mtp_layers_block_type
        self.layers = torch.nn.ModuleList(NemotronHBlock(self.config, index) for index in range(2))
        (first, last), hidden = self.layers, self.config.hidden_size
        first.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
        first.enorm, first.hnorm, last.final_layernorm = (copy.deepcopy(first.norm) for _ in range(3))
        self.tie_with_main_model(model)

    def tie_with_main_model(self, model: Any) -> None:
        self.embed_tokens, self.shared_head = model.get_input_embeddings(), model.lm_head

    def forward_layer(self, _: int, hidden: torch.Tensor, *__: Any, input_ids: torch.Tensor) -> torch.Tensor:
        first, last = self.layers
        hidden = first.eh_proj(torch.cat([first.enorm(self.embed_tokens(input_ids)), first.hnorm(hidden)], dim=-1))
        causal = torch.full((hidden.shape[1],) * 2, -torch.inf, dtype=hidden.dtype).triu(1)
        return last.final_layernorm(last(first(hidden, attention_mask=causal[None, None])))


def has_streams(model: Any) -> bool:
    return hasattr(model.get_decoder(), "hyper_connection_mixer")


def untrained(model: Any) -> Any:
    text = model.config.get_text_config()
    if text.model_type == "nemotron_h":
        return NemotronHead(model)
    is_sparse = has_streams(model) or text.model_type == "glm_moe_dsa"
    text.num_mtp_layers, text.mtp_layer_types = 1, ["indexed_attention" if is_sparse else "full_attention"]
    if text.model_type in ("glm4_moe_lite", "glm_moe_dsa"):
        text.mtp_mlp_layer_types = ["sparse"]
    # MtpModel takes the kind of its norms from the last layer, so that must be one with attention.
    decoder = model.get_decoder()
    layers, decoder.layers = (
        decoder.layers,
        torch.nn.ModuleList(it for it in decoder.layers if hasattr(it, "self_attn")),
    )
    head, decoder.layers = MtpModel(model, 1), layers
    return head


def attach(model: Any) -> Any:
    """A head for `model` with random weights that bfloat16 holds exactly."""
    head = untrained(model)
    head.config._attn_implementation = head.config._experts_implementation = "eager"
    if has_streams(model):
        # Spillway's head attends densely.
        head.layers[0].mtp_block.self_attn.indexer.token_budget = 256
    if head.config.model_type == "glm_moe_dsa":
        head.layers[0].mtp_block.self_attn.indexer.index_topk = 256
        # Its layers also return their selection, which MtpModel does not expect.
        head.layers[0].mtp_block.register_forward_hook(lambda _layer, _inputs, outputs: outputs[0])
    torch.manual_seed(1)
    for name, parameter in head.layers.named_parameters():
        noise = torch.randn(parameter.shape)
        # Norms are stored less 1. Flat attention would average its values away.
        parameter.data = 0.3 * noise + ("q_norm" in name) if "norm" in name else noise * parameter.shape[-1] ** -0.5
        parameter.data += float("norm" in name and head.config.model_type in (*AS_LAYER, "nemotron_h"))
    checkpoints.seed_selection_biases(head.layers)
    head.layers.bfloat16().float()
    return head.eval()


def rounded(head: Any, model: Any) -> Any:
    """The same head in bfloat16, for the model in bfloat16."""
    bf16_head = copy.deepcopy(head).bfloat16()
    bf16_head.tie_with_main_model(model)
    return bf16_head


def tensors(head: Any) -> checkpoints.Tensors:
    published, names = {}, {"": ""} if isinstance(head, NemotronHead) else NAMES
    for name, tensor in head.layers.state_dict(prefix="layers.").items():
        old = next(old for old in names if name.startswith(old))
        published["mtp." + names[old] + name.removeprefix(old)] = (
            tensor if name.endswith(checkpoints.SELECTION_BIAS) else tensor.bfloat16().contiguous()
        )
    if head.config.model_type in ("qwen3_next", *AS_LAYER):
        checkpoints.unfuse_experts(published, "mtp.layers.0.mlp.experts")
    if isinstance(head, NemotronHead):
        checkpoints.unfuse_experts(published, "mtp.layers.1.mixer.experts")
    return published


def as_layer(head_tensors: checkpoints.Tensors, layer: int) -> checkpoints.Tensors:
    """The head as GLM publishes it."""
    parts = {}
    for name, tensor in head_tensors.items():
        old = next(old for old in IN_LAYER if name.startswith(f"mtp.{old}"))
        parts[IN_LAYER[old] + name.removeprefix(f"mtp.{old}")] = tensor
    return {f"model.layers.{layer}.{name}": tensor.clone() for name, tensor in parts.items()}


def store_within(folder: Path, head: Any) -> None:
    """Puts the head into a checkpoint's own weights, in place of any that it has."""
    stored: checkpoints.Tensors = {}
    for file in folder.glob("model*.safetensors*"):
        stored |= {name: tensor.clone() for name, tensor in load_file(file).items()} if file.suffix != ".json" else {}
        file.unlink()
    trunk = {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")}
    config, own = json.loads((folder / "config.json").read_text()), tensors(head)
    if config["model_type"] in AS_LAYER:
        own = as_layer(own, config["num_hidden_layers"])
    checkpoints.write_weights(folder, trunk | own, shards=2)


def states(head: Any, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """The head's state for each token but the first, from the hidden state of the token before it."""
    positions = torch.arange(1, ids.shape[1]).expand(len(ids), -1)
    return head.forward_layer(0, hidden, positions, None, input_ids=ids[:, 1:])


def passed_on(owner: Any, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """What `run` gives, and the state that a head takes from it: the same, or the streams before `owner` mixed them."""
    seen = []
    with ExitStack() as hooks:
        if hasattr(owner, "hyper_connection_mixer"):
            hooks.enter_context(
                owner.hyper_connection_mixer.register_forward_pre_hook(lambda _, args: seen.extend(args))
            )
        seen.append(run())
    return seen[-1], seen[0]


def logprobs(model: Any, head: Any, ids: list[int], drafts: list[int]) -> list[torch.Tensor]:
    """For each of the drafts that follow `ids`, the head's log-probabilities of every token in its place."""
    rows = []
    with torch.no_grad():
        decoder = model.get_decoder()
        _, hidden = passed_on(decoder, lambda: decoder(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state)
        for depth in range(len(drafts)):
            mixed, own = passed_on(head.layers[0], partial(states, head, torch.tensor([ids + drafts[:depth]]), hidden))
            hidden = torch.cat([hidden, own[:, -1:]], dim=1)
            rows.append(head.shared_head(mixed)[0, -1].float().log_softmax(-1))
    return rows
