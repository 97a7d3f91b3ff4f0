"""Our block decoders against the gguf package's, on random bytes. Every kernel is in turn held against ours."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest

import harness
import llama_cpp

BLOCKS = 4096
GGUF_TYPES = (
    "f32 f16 bf16 nvfp4 mxfp4 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs "
    "iq3_s iq3_xxs iq2_s iq2_xs iq2_xxs iq1_m iq1_s tq1_0 tq2_0"
)


@pytest.fixture(scope="module")
def decoder():
    """The path of the `decode` example. With the whole workspace named, its dependencies are those already built."""
    build = ["cargo", "build", "--locked", "--workspace", "--example", "decode", "--message-format", "json"]
    messages = subprocess.run(build, cwd=harness.ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return next(path for message in messages if (path := json.loads(message).get("executable")))


def decode(decoder, name, blocks):
    values = subprocess.run([decoder, name], input=blocks.tobytes(), check=True, stdout=subprocess.PIPE).stdout
    return np.frombuffer(values, "<f4").reshape(len(blocks), -1)


def random_blocks(size):
    return np.random.default_rng(size).integers(0, 256, (BLOCKS, size), dtype=np.uint8)


def test_every_format_is_checked_here_and_has_the_packages_block_size(decoder):
    lines = subprocess.run([decoder], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    ours = {name: (int(cols), int(size)) for name, cols, size in map(str.split, lines)}
    theirs = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]] for name in GGUF_TYPES.split()}
    # test_int4.py and test_ordinary_files.py check these, which no file holds as blocks.
    theirs |= {"int4-g128": (128, 68), "int4-g32": (32, 20), "int4-sym": (32, 18), "nvfp4-half": (32, 18)}
    # test_architectures.py holds it to torch's values.
    theirs |= {"mxfp8": (32, 33)}
    assert ours == theirs | {"q2_0": (64, 18), "tq3_1s": (32, 16), "fp8-block": (1, 1), "fp8-row": (1, 1)}


@pytest.mark.parametrize("name", GGUF_TYPES.split())
def test_random_blocks_decode_to_exactly_what_the_gguf_package_gives(decoder, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = random_blocks(gguf.GGML_QUANT_SIZES[kind][1])
    with np.errstate(invalid="ignore", over="ignore"):
        wanted = gguf.quants.dequantize(blocks, kind)
    assert np.isfinite(wanted).mean() > 0.9
    np.testing.assert_array_equal(decode(decoder, name, blocks), wanted)


def test_q2_0_decodes_as_in_llama_cpps_own_package(decoder):
    """The released gguf package lacks it."""
    script = """import sys, gguf, numpy
blocks = numpy.frombuffer(sys.stdin.buffer.read(), "u1")
sys.stdout.buffer.write(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(42)).tobytes())"""
    blocks, home = random_blocks(18), llama_cpp.source() / "gguf-py"
    done = subprocess.run(
        [sys.executable, "-c", script], input=blocks.tobytes(), cwd=home, check=True, capture_output=True
    )
    np.testing.assert_array_equal(
        decode(decoder, "q2_0", blocks), np.frombuffer(done.stdout, "<f4").reshape(BLOCKS, 64)
    )


@pytest.mark.parametrize("name", ["fp8-block", "fp8-row"])
def test_every_fp8_code_has_torchs_value(decoder, name):
    import torch

    codes = np.arange(256, dtype=np.uint8)[:, None]
    wanted = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(decode(decoder, name, codes), wanted)


def test_tq3_1s_is_a_signed_hadamard_transform_of_its_levels(decoder):
    levels = np.array([-1.996684, -1.291398, -0.740341, -0.247508, 0.230106, 0.725222, 1.277503, 1.988943])
    signs = np.array([int(sign + "1") for sign in "+-+-++-+--+-++-+--+-+--+-++-+--+"])
    hadamard = np.ones((1, 1))
    while len(hadamard) < 32:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)

    blocks = random_blocks(16)
    scales = np.random.default_rng(0).normal(size=(BLOCKS, 2)).astype("<f2")
    blocks[:, :4] = scales.view(np.uint8)
    codes = np.unpackbits(blocks[:, 4:], axis=1, bitorder="little").reshape(BLOCKS, 32, 3) @ [1, 2, 4]
    wanted = (levels[codes] * scales.repeat(16, axis=1)) @ hadamard * signs / np.sqrt(32)
    np.testing.assert_allclose(decode(decoder, "tq3_1s", blocks), wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "loss"), [("q8_0", 0.01), ("q6_k", 0.025), ("q4_k", 0.09)])
def test_the_benchmarks_quantizers_write_what_the_gguf_package_reads(name, loss):
    import torch

    import synth_quantize

    weights = np.random.default_rng(0).normal(0, 0.02, (16, 1024)).astype(np.float32)
    blocks = getattr(synth_quantize, name)(torch.from_numpy(weights)).numpy()
    found = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    assert np.linalg.norm(found - weights) < loss * np.linalg.norm(weights)
