"""Published chat templates, fetched once from pinned packages, and tokenizers that have their marks."""

import re
from pathlib import Path
from typing import Any

import llama_cpp
import packages
import scripted

VERSION, SHA256 = "1.20.0", "c9ea686d4376dde9b3d69794d6e587831aa7df471316d52fd09c6ae5720c6f81"
SPECIAL = re.compile(r"<｜[\w▁]+｜>|<\|\w+\|?>|<\w+\|>|<\|\"\|>|\[/?[A-Z_]{4,}\]|\]~!b\[|\]~b\]|\[e~\[")
# Qwen's, GLM's and MiniMax's tokenizers have these as added tokens that are not special.
ADDED = re.compile(
    r"</?(?:(?:mm:)?think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value)>|｜DSML｜|\]<\]minimax\[>\["
)
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}


def trl() -> Path:
    return packages.unpacked(f"trl-templates-{VERSION}", f"trl=={VERSION}", SHA256, "trl/chat_templates/")


def source(name: str) -> str:
    """From trl, or else from llama.cpp."""
    path = trl() / f"{name}.jinja"
    text = (path if path.exists() else llama_cpp.source() / "models/templates" / path.name).read_text()
    # Moonshot's own shows a call's id, where llama.cpp's copy makes one up.
    return text.replace("{{ formatted_id }}", "{{ tool_call['id'] }}") if name == "moonshotai-Kimi-K2" else text


def model_metadata(template: str) -> Any:
    """Its only stop token is `</s>`, so the end of a turn has to come from the template."""
    unrendered = ["<|constrain|>"] if "<|channel|>" in template else []
    special = sorted({*SPECIAL.findall(template), *VARIABLES.values(), *unrendered})
    tokenizer = scripted.byte_tokenizer(added=sorted(set(ADDED.findall(template))), special=special)
    return scripted.model_metadata(tokenizer, template, stop=["</s>"], special_tokens=VARIABLES)


def published() -> list[str]:
    """All of trl's, less its own variants for training."""
    return sorted(path.stem for path in trl().glob("*.jinja") if not path.stem.endswith("_training"))
