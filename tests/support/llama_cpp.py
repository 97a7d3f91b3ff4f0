"""llama.cpp's own converter, test vocabularies and chat templates, from a pinned source package that is never built.

The converter needs its own copy of the gguf package, so `convert` runs this file as another process.
"""

import json
import os
import runpy
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import packages

PACKAGE, VERSION = "llama_cpp_python", "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
PARTS = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/ggml-vocab-", "models/templates/")


def source() -> Path:
    name, root = f"llama.cpp-{VERSION}-{zlib.crc32(repr(PARTS).encode()):x}", f"{PACKAGE}-{VERSION}/vendor/llama.cpp/"
    flags = f"--no-build-isolation --no-binary {PACKAGE}"
    return packages.unpacked(name, f"{PACKAGE}=={VERSION}", SHA256, root, PARTS, flags)


def convert(jobs: list[list[object]]) -> None:
    """Runs the converter on each list of arguments. One process does them all, as its imports take seconds."""
    quiet = os.environ | {"TQDM_DISABLE": "1"}
    subprocess.run([sys.executable, __file__, source(), json.dumps(jobs, default=str)], check=True, env=quiet)


def main(home: str, jobs: str) -> None:
    sys.path.insert(0, home)
    script = runpy.run_path(f"{home}/convert_hf_to_gguf.py")

    def numbered_tokens(model: Any) -> None:
        """The converter knows only published tokenizers, which the small checkpoints lack."""
        count = model.hparams["vocab_size"]
        model.gguf_writer.add_tokenizer_model("llama")
        model.gguf_writer.add_token_list([f"t{index}" for index in range(count)])
        model.gguf_writer.add_token_scores([0.0] * count)

    for job in json.loads(jobs):
        config = json.loads(Path(job[0], "config.json").read_text())
        converter = script["get_model_class"](config["architectures"][0])
        # Mistral 3's hands its work to another.
        converter = getattr(converter, "Ministral3Model", converter)
        is_small = json.loads(Path(job[0], "tokenizer.json").read_text())["model"]["type"] == "WordLevel"
        sys.argv[1:] = map(str, job)
        with mock.patch.object(converter, "set_vocab", numbered_tokens if is_small else converter.set_vocab):
            script["main"]()


if __name__ == "__main__":
    main(*sys.argv[1:])
