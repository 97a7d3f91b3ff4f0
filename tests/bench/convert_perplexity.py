#!/usr/bin/env python3
"""Hold `spillway convert` against llama.cpp's own converter and quantizer, by the perplexity that llama.cpp finds.

    tests/bench/convert_perplexity.py LLAMA_CPP/bin SCRATCH_FOLDER

Build llama.cpp natively: conda-forge's has no AVX, and takes about six times as long.
Both sides give each tensor the same type. The text is the language reference that Python's `help` prints.
Prints a JSON line for each type, and exits with 1 if a perplexity is more than 2% from llama.cpp's.
  identical        the share of tensors whose bytes are the same on both sides
  error_ratio      our RMS error over llama.cpp's, in the first rows of the others
  peak_memory_mib  the most that `spillway convert` had resident, its verification included
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
import harness
import llama_cpp

TOLERANCE = 0.02
TOPICS = ("execmodel", "types", "import", "calls", "comparisons", "attribute-access")


def convert(model: Path, out: Path, kind: str) -> dict[str, Any]:
    command = [harness.BINARY, "convert", "--model", model, "--out", out, "--format", kind, "--json"]
    # A child's peak starts at its parent's size, so a bare interpreter stands between.
    measure = "import os, sys; _, status, use = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    measure += "print(use.ru_maxrss, use.ru_utime + use.ru_stime); sys.exit(status != 0)"
    done = subprocess.run([sys.executable, "-c", measure, *map(str, command)], stdout=subprocess.PIPE, check=True)
    report, _, usage = done.stdout.strip().rpartition(b"\n")
    peak, seconds = map(float, usage.split())
    outputs = json.loads(report)["verification"]["outputs"]
    return {"peak_memory_mib": round(peak / 1024), "cpu_seconds": round(seconds), "verification": outputs}


def tensors(path: Path) -> dict[str, gguf.ReaderTensor]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def quantize(programs: Path, source: Path, out: Path, kind: str, like: dict[str, gguf.ReaderTensor]) -> None:
    flags = ["--pure"]
    for name, tensor in like.items():
        if (wanted := tensor.tensor_type.name.lower()) not in (kind, "f32"):
            own = {"token_embd.weight": "--token-embedding-type", "output.weight": "--output-tensor-type"}
            flags += [own[name], wanted] if name in own else ["--tensor-type", f"^{re.escape(name)}$={wanted}"]
    command = [programs / "llama-quantize", *flags, source, out, kind, threads()]
    subprocess.run(list(map(str, command)), capture_output=True, check=True)


def threads() -> int:
    return len(os.sched_getaffinity(0))


def compare(exact: Path, ours: dict[str, gguf.ReaderTensor], theirs: dict[str, gguf.ReaderTensor]) -> dict[str, Any]:
    types = [{name: tensor.tensor_type.name for name, tensor in side.items()} for side in (ours, theirs)]
    if types[0] != types[1]:
        raise SystemExit(f"the types differ: {sorted(types[0].items() ^ types[1].items())[:8]}")

    def values(tensor: gguf.ReaderTensor) -> np.ndarray:
        return gguf.quants.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:64], tensor.tensor_type)

    source = tensors(exact)
    others = [name for name in ours if not np.array_equal(ours[name].data, theirs[name].data)]
    errors = [sum(np.sum((values(side[n]) - values(source[n])) ** 2) for n in others) for side in (ours, theirs)]
    ratio = round(float(np.sqrt(errors[0] / errors[1])), 4) if others else 1
    return {"identical": round(1 - len(others) / len(ours), 3), "error_ratio": ratio}


def perplexity(programs: Path, model: Path, text: Path, chunks: int) -> float:
    command = [programs / "llama-perplexity", "-m", model, "-f", text, "-c", 512, "-b", 512, "--chunks", chunks]
    command += ["-t", threads(), "--no-warmup"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(f"llama.cpp did not run {model}:\n{done.stderr[-2000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder of llama-quantize and llama-perplexity")
    parser.add_argument("scratch", type=Path, help="keeps the unquantized GGUF between runs")
    parser.add_argument("--model", default=harness.GRANITE)
    parser.add_argument("--types", nargs="+", default=["q8_0", "q4_0", "q4_1", "q4_k", "q6_k"])
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, whose second halves are scored")
    args = parser.parse_args()

    model = harness.hub_folder(args.model)
    args.scratch.mkdir(parents=True, exist_ok=True)
    exact, text = args.scratch / f"{args.model.replace('/', '--')}.gguf", args.scratch / "text.txt"
    text.write_text("\n".join(topics[topic] for topic in TOPICS))
    if not exact.exists():
        llama_cpp.convert([[model, "--outtype", "bf16", "--outfile", exact.with_suffix(".part")]])
        exact.with_suffix(".part").rename(exact)
    missed = False
    for kind in args.types:
        folder, their_file = args.scratch / kind, args.scratch / f"llama-{kind}.gguf"
        shutil.rmtree(folder, ignore_errors=True)
        line = {"type": kind} | convert(model, folder, kind)
        our_file = next(folder.glob("*.gguf"))
        ours = tensors(our_file)
        quantize(args.programs, exact, their_file, kind, ours)
        line |= compare(exact, ours, tensors(their_file))
        found, wanted = (perplexity(args.programs, file, text, args.chunks) for file in (our_file, their_file))
        line |= {"perplexity": found, "llama_perplexity": wanted, "ratio": round(found / wanted, 4)}
        print(json.dumps(line), flush=True)
        missed |= abs(found / wanted - 1) > TOLERANCE
        shutil.rmtree(folder)
        their_file.unlink()
    sys.exit(missed)


if __name__ == "__main__":
    main()
