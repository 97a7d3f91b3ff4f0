"""Checks `spillway convert` and support/q4nx.py against Q4NX tiles from another converter, which are not in this tree.

    PYTHONPATH=tests/support python tests/manual/check_q4nx.py GOLDEN_DIR [CONFIGS_DIR]

GOLDEN_DIR has a 64 x 512 matrix as TYPE.input.ggml.bin and TYPE.packed.ORDER.bin, and its digest in expected.json.
The matrix goes into a GGUF model, which is converted to Q4NX and back. CONFIGS_DIR has published Qwen3.5-SIZE.json.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy
from safetensors.torch import load_file

import checkpoints
import harness
import q4nx

# By type, the tile's size and the matrix that holds it, in GGUF and in Q4NX.
PLACES = {
    "q4_1": (q4nx.Q4_1, "blk.0.ffn_gate.weight", "model.layers.0.mlp.gate_proj.weight"),
    "q8_0": (q4nx.Q8_0, "blk.0.ffn_up.weight", "model.layers.0.mlp.up_proj.weight"),
}


def convert(model: Path, out: Path, *flags: str) -> Path:
    done = harness.run("convert", "--model", model, "--out", out, "--no-verify", *flags)
    assert done.returncode == 0, done.stderr
    return out


def gguf_tensors(folder: Path) -> dict[str, numpy.ndarray]:
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(next(folder.glob("*.gguf")), "r+").tensors}


def check_tiles(golden: Path, scratch: Path) -> None:
    settings = checkpoints.settings("qwen3_5_text", checkpoints.ALIGNED_HYBRID, hidden_size=512, intermediate_size=64)
    checkpoints.build(checkpoints.Case(settings), scratch / "source")
    model = convert(scratch / "source", scratch / "gguf", "--format", "q4_1", "--tensor-type", "ffn_up=q8_0")
    blocks = {kind: numpy.fromfile(golden / f"{kind}.input.ggml.bin", numpy.uint8) for kind in PLACES}
    stored = gguf_tensors(model)
    for kind, (_, name, _) in PLACES.items():
        stored[name][:] = blocks[kind].reshape(64, -1)
    expected = json.loads((golden / "expected.json").read_text())
    for p in (16, 32):
        flags = ("--format", "q4nx", "--q4nx-order", f"p{p}", "--tensor-type", "up_proj=q8_0")
        out = convert(model, scratch / f"p{p}", *flags)
        written = load_file(out / "model.q4nx")
        read = gguf_tensors(convert(out, scratch / f"back-{p}", "--format", "gguf-f32"))
        for kind, (size, in_gguf, name) in PLACES.items():
            tiles = (golden / f"{kind}.packed.p{p}.bin").read_bytes()
            assert written[name].numpy().tobytes() == tiles
            assert q4nx.pack(blocks[kind].reshape(64, 16, -1), size, p).tobytes() == tiles
            for values in (read[in_gguf], q4nx.decode(written[name], p).numpy()):
                digest = hashlib.sha256((values + 0).tobytes()).hexdigest()
                assert digest == expected[kind]["dequantized_f32le_row_major_sha256"]
            print(f"{kind} in p{p}: the tiles are the golden bytes, and read back as the golden values")


def main(golden: str, configs: str = "") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        check_tiles(Path(golden), Path(scratch))
        for build in q4nx.PUBLISHED:
            if configs and (config := Path(configs, f"Qwen3.5-{build}.json")).exists():
                q4nx.write_sparse(Path(scratch), json.loads(config.read_text()))
                checkpoints.write_tokenizer(Path(scratch))
                q4nx.check_plan(Path(scratch), build)
                print(f"{config.name}: the plan has the published shapes")


if __name__ == "__main__":
    main(*sys.argv[1:])
