"""Runs Spillway's GGUF of a small checkpoint of each architecture in llama.cpp, against transformers on the source.

    PYTHONPATH=tests/support python tests/manual/convert_llama_cpp.py PREFIX

PREFIX holds llama.cpp's `include` and `lib`, as conda-forge's package installs them. It needs a C compiler.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch

import checkpoints
from checkpoints import ALIGNED, ALIGNED_EXPERTS, ALIGNED_HYBRID, Case, multimodal, settings
from conversions import convert

EXPERTS = ALIGNED_EXPERTS | {"shared_expert_intermediate_size": 128}
CASES = {
    "llama": Case(settings("llama", ALIGNED, rope_theta=500.0, rope_scaling=checkpoints.LLAMA3)),
    "granite": checkpoints.CASES["granite"],
    "mixtral": Case(settings("mixtral", ALIGNED, num_local_experts=4)),
    "gemma4": checkpoints.CASES["gemma4-moe"],
    "glm": checkpoints.CASES["glm-air"],
    "deepseek-v3": checkpoints.CASES["deepseek-v3-fp8"],
    "minimax-m2": checkpoints.CASES["minimax-m2-fp8"],
    "ministral3": checkpoints.CASES["ministral3"],
    "nemotron": Case(checkpoints.nemotron(checkpoints.ALIGNED_NEMOTRON, moe_latent_size=128)),
    "qwen2": Case(settings("qwen2", ALIGNED, rope_scaling=checkpoints.YARN)),
    "qwen3": Case(settings("qwen3", ALIGNED, head_dim=128)),
    "qwen3-moe": checkpoints.CASES["qwen3-moe-fp8"],
    "qwen3-next": Case(
        settings("qwen3_next", checkpoints.ALIGNED_NEXT, num_hidden_layers=2, full_attention_interval=2)
    ),
    "qwen3.5": checkpoints.CASES["qwen3.5-tied"],
    "qwen3.6": Case(multimodal(settings("qwen3_5_moe_text", ALIGNED_HYBRID, EXPERTS))),
    "gpt-oss": Case(
        settings(
            "gpt_oss",
            checkpoints.PUBLISHED_GPT_OSS,
            hidden_size=256,
            intermediate_size=256,
            sliding_window=19,
            num_local_experts=5,
            num_experts_per_tok=2,
        )
    ),
}
# The maximum mean error in log-probability. llama.cpp keeps keys and values in f16, and rounds activations for q8_0.
BOUNDS = {"gguf-f32": 0.02, "q8_0": 0.15}
# Writes the logits after each of the token ids in its arguments.
PROGRAM = """
#include <llama.h>
#include <stdlib.h>
int main(int count, char **words) {
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, settings);
    for (int word = 2; word < count; word++) {
        llama_token token = atoi(words[word]);
        if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        fwrite(llama_get_logits_ith(context, -1), 4, llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
    }
}
"""


def main(prefix: Path, scratch: Path) -> bool:
    torch.set_num_threads(1)
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml"]
    build = ["cc", "-xc", "-", f"-I{prefix}/include", *libraries, "-o", f"{scratch}/logits"]
    subprocess.run(build, input=PROGRAM.encode(), check=True)
    ids, passed = random.Random(1).choices(range(checkpoints.VOCABULARY), k=80), True
    for name, case in CASES.items():
        wanted = checkpoints.logprobs(checkpoints.build(case, scratch / name)[torch.float32], ids)
        for kind, bound in BOUNDS.items():
            out = scratch / f"{name}-{kind}"
            convert(scratch / name, out, kind)
            done = subprocess.run(
                [scratch / "logits", *out.iterdir(), *map(str, ids)], capture_output=True, check=False
            )
            if done.returncode:
                print(name, kind, done.stderr.decode()[-600:])
                passed = False
                continue
            found = torch.tensor(numpy.frombuffer(done.stdout, numpy.float32)).view(wanted.shape).log_softmax(-1)
            error = (found - wanted).abs().mean().item()
            print(f"{name:10} {kind:9} {error:.4f}", flush=True)
            passed &= error <= bound
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Path(sys.argv[1]), Path(folder)))
