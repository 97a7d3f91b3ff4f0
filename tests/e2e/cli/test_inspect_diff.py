"""`spillway inspect A --diff B` against what the safetensors and gguf packages wrote."""

import json

import numpy as np
from safetensors.numpy import save_file

import gguf_files
import tiny
from harness import run


def diff(a, b):
    result = run("inspect", a, "--diff", b, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_files_that_no_loader_takes_are_compared_as_stored(tmp_path):
    """Every name is right in the second file, but its Q8_0 tiles have a block that the runtime does not expect."""
    a, b = tmp_path / "a.q4nx", tmp_path / "b.q4nx"
    shared = {"model.norm.weight": np.ones(4, np.float32)}
    for path, tile in ((a, 8704), (b, 9216)):
        save_file(shared | {f"model.layers.{n}.out.weight": np.zeros((1, 2, tile), np.int8) for n in range(3)}, path)
    report = diff(a, b)
    assert (report["same"], report["matching"], report["names"]) == (False, 1, "stored")
    assert report["differences"][0] == {
        "name": "model.layers.0.out.weight",
        "a": {"type": "i8", "shape": [1, 2, 8704], "bytes": 17408},
        "b": {"type": "i8", "shape": [1, 2, 9216], "bytes": 18432},
    }
    lines = [" ".join(line.split()) for line in run("inspect", a, "--diff", b).stdout.splitlines()]
    assert "model.layers.*.out.weight 3 i8 [1, 2, 8704] i8 [1, 2, 9216]" in lines
    assert diff(a, a)["same"]


def test_names_and_types_differ_too(tmp_path):
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({"both": np.ones(2, np.float32), "old\x1b[2J": np.ones(1, np.float32)}, a)
    save_file({"both": np.ones(2, np.float16), "new": np.ones(1, np.float32)}, b)
    types = {it["name"]: [it[side] and it[side]["type"] for side in "ab"] for it in diff(a, b)["differences"]}
    assert types == {"both": ["f32", "f16"], "old\x1b[2J": ["f32", None], "new": [None, "f32"]}
    text = run("inspect", a, "--diff", b).stdout
    assert "1 differ in shape or type, 1 are only in A and 1 only in B" in text and "\x1b" not in text

    b.write_bytes(b.read_bytes()[:-1])
    run("inspect", a, "--diff", b).assert_mistake(b.name, "truncated")
    run("inspect", a, "--diff", tmp_path / "absent").assert_mistake("no such model", "absent")
    run("inspect", a, "--verify").assert_mistake("--diff")


def test_shards_of_gguf_count_as_one(tmp_path):
    whole = gguf_files.tiny(tmp_path / "whole.gguf", extra=("spare.weight",))
    gguf_files.tiny(tmp_path / "shards/split.gguf", per_shard=4)
    report = diff(whole, tmp_path / "shards")
    assert report["matching"] == report["b"]["tensors"] == 11
    assert report["differences"] == [
        {"name": "spare.weight", "a": {"type": "f32", "shape": [8], "bytes": 32}, "b": None}
    ]


def test_files_of_different_kinds_meet_under_canonical_names(tmp_path):
    source, out = tiny.write(tmp_path / "source"), tmp_path / "out"
    flags = ["--format", "q8_0", "--tensor-type", "attn_v=q4_1", "--no-verify"]
    assert run("convert", "--model", source, "--out", out, *flags).returncode == 0
    report = diff(source, out)
    found = {it["name"]: it for it in report["differences"]}
    assert report["names"] == "canonical" and all(it["a"]["shape"] == it["b"]["shape"] for it in found.values())
    assert found["layers.1.self_attn.v_proj.weight"]["b"]["type"] == "q4_1"
    assert found["layers.0.mlp.experts.3.down_proj.weight"]["b"]["type"] == "q8_0"
    assert "layers.0.mlp.gate.weight" not in found
