"""`spillway convert` loses nothing, and leaves nothing half written."""

import fcntl
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import load_file, save_file

import tiny
from harness import BINARY, Process, environment, run, wait_until


@pytest.fixture
def source(tmp_path):
    return tiny.write(tmp_path / "source")


def convert(source, out, *flags):
    return run("convert", "--model", source, "--out", out, "--format", "q8_0", "--no-verify", *flags)


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def enlarge(folder, vocabulary):
    """Gives the model an embedding of any size, as a hole in its file."""
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "rest.safetensors")
    size = vocabulary * tiny.WIDTH * 4
    entry = {"dtype": "F32", "shape": [vocabulary, tiny.WIDTH], "data_offsets": [0, size]}
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    (folder / "model.safetensors").unlink()
    (folder / "table.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / "table.safetensors", 8 + len(header) + size)
    tiny.configure(folder, vocab_size=vocabulary, tie_word_embeddings=True)


def test_a_dry_run_shows_the_plan_and_writes_nothing(source, tmp_path):
    before = contents(tmp_path)
    done = convert(source, tmp_path / "new/out", "--dry-run")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "blk.N.ffn_gate_inp.weight 2 4 × 64 f32 f32 floor: it stays unquantized" in lines
    assert done.returncode == 0 and contents(tmp_path) == before


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_output_appears(source, tmp_path, exists):
    out, before = tmp_path / "模型 out", contents(tmp_path)
    if exists:
        out.mkdir()
    done = convert(source, out)
    assert done.returncode == 0 and "writing: 100%" in done.stderr
    after = contents(tmp_path)
    assert after.items() >= before.items() and after.keys() - before.keys() == {out, out / "source-Q8_0.gguf"}


def test_a_gguf_file_can_be_named(source, tmp_path):
    reports = [json.loads(convert(source, tmp_path / out, "--json").stdout) for out in ("folder", "new/mine.GGUF")]
    assert [report["files"][0]["name"] for report in reports] == ["source-Q8_0.gguf", "mine.GGUF"]
    (file,) = (tmp_path / "new").iterdir()
    assert file.name == "mine.GGUF" and file.read_bytes() == (tmp_path / "folder/source-Q8_0.gguf").read_bytes()


@pytest.mark.parametrize(
    ("out", "flags", "words"),
    [
        ("taken", (), "already holds notes.txt"),
        ("taken/notes.txt", (), "cannot use as a folder"),
        ("source", (), "within the source"),
        ("link/deeper", (), "within the source"),
        ("out", ("--format", "q3"), "q4_k"),
        ("out", ("--tensor-type", "attn_v"), "REGEX=TYPE"),
        ("out", ("--tensor-type", "(=q8_0"), "unclosed group"),
        ("out", ("--tensor-type", "attn_v=int4"), "not a tensor type"),
        ("out", ("--tensor-type", "atn_v=f16"), "matches no tensor"),
        ("out", ("--tensor-type", "attn_v=nvfp4"), "cannot store it as nvfp4"),
        ("out", ("--tensor-type", "attn=iq2_s"), "attn_k.weight: the format cannot store it as iq2_s, only as bf16"),
        ("out", ("--tensor-type", "norm=q4_0"), "norm.weight: the format cannot store it as q4_0, only as f32"),
        ("out", ("--tensor-type", "attn=f16", "--tensor-type", "attn_v=f32"), "--tensor-type 'attn=f16' comes first"),
        ("out.gguf", ("--format", "bf16"), "bf16 is not GGUF"),
        ("mine.gguf", (), "mine.gguf exists"),
        ("out", ("--format", "bf16", "--tensor-type", "v_proj=q8_0"), "cannot store it as q8_0"),
    ],
)
def test_a_mistake_changes_nothing(source, tmp_path, out, flags, words):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    (tmp_path / "mine.gguf").write_text("mine too")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    convert(source, tmp_path / out, *flags).assert_mistake(words)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("value", "kind", "words"), [(numpy.nan, "q8_0", "in row 3"), (1e6, "f16", "use bf16")])
def test_a_value_that_cannot_be_stored_is_named(source, tmp_path, value, kind, words):
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"][3, 5] = value
    save_file(tensors, source / "model.safetensors")
    done = convert(source, tmp_path / "out", "--format", kind)
    assert done.returncode == 1 and "layers.1.self_attn.v_proj.weight" in done.stderr and words in done.stderr
    assert list(tmp_path.iterdir()) == [source]


def test_an_unfinished_download_is_refused(source, tmp_path):
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"model.norm.weight": 0 * tensors["model.norm.weight"]}, source / "model.safetensors")
    done = convert(source, tmp_path / "out")
    assert done.returncode == 1 and "interrupted download" in done.stderr and list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_model_and_blocks_no_other(source, tmp_path, signum):
    enlarge(source, 1 << 22)
    with Process("convert", "--model", source, "--out", tmp_path / "out", "--format", "mxfp4") as process:
        wait_until(lambda: list(tmp_path.glob(".*/*/model.safetensors.partial")), "the weights' file")
        assert process.stop(signum) != 0
    left = [path.name for path in tmp_path.rglob("*") if path.is_file() and source not in path.parents]
    assert not (tmp_path / "out").exists() and bool(left) == (signum == signal.SIGKILL)
    assert all(name == "lock" or name.endswith(".partial") for name in left)
    assert convert(tiny.write(tmp_path / "small"), tmp_path / "out").returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "small", "source"]


def test_a_run_under_nohup_outlives_its_terminal(source, tmp_path):
    enlarge(source, 1 << 19)
    command = [
        "nohup",
        BINARY,
        "convert",
        "--model",
        source,
        "--out",
        tmp_path / "out",
        "--format",
        "f16",
        "--no-verify",
    ]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"writing" in process.stderr.readline()
        process.send_signal(signal.SIGHUP)
        assert b"wrote" in process.communicate()[0]


def test_two_runs_do_not_share_a_folder(source, tmp_path):
    (tmp_path / ".out.spillway-partial").mkdir()
    with open(tmp_path / ".out.spillway-partial/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = convert(source, tmp_path / "out")
    assert done.returncode == 1 and "another conversion" in done.stderr and os.path.exists(lock.name)


def test_an_output_larger_than_the_disk_is_refused_at_once(source, tmp_path):
    """The source is a hole of 6 TiB."""
    config = json.loads((source / "config.json").read_text()) | {"model_type": "llama", "num_hidden_layers": 1}
    hidden, width = 1 << 16, 1 << 24
    shapes = {"embed_tokens": [2, hidden], "norm": [hidden], "layers.0.self_attn.o_proj": [hidden, 4]}
    shapes |= {f"layers.0.{name}_layernorm": [hidden] for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": [4, hidden] for name in "qkv"}
    shapes |= {f"layers.0.mlp.{name}_proj": [width, hidden] for name in ("gate", "up")}
    shapes["layers.0.mlp.down_proj"] = [hidden, width]
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * int(numpy.prod(shape))
        entries[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    (source / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(source / "model.safetensors", 8 + len(header) + end)
    sizes = {"hidden_size": hidden, "intermediate_size": width, "vocab_size": 2, "head_dim": 2}
    (source / "config.json").write_text(json.dumps(config | sizes | {"tie_word_embeddings": True}))
    done = convert(source, tmp_path / "out", "--format", "gguf-f32")
    (source / "model.safetensors").unlink()
    done.assert_mistake("not enough disk space", "12.0 TiB")
    assert list(tmp_path.iterdir()) == [source]


def test_memory_does_not_grow_with_a_tensor(source, tmp_path):
    enlarge(source, 1 << 20)
    command = [BINARY, "convert", "--model", source, "--out", tmp_path / "out", "--format", "bf16", "--no-verify"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        status = Path(f"/proc/{process.pid}/status")
        peaks = [line for _ in process.stderr for line in status.read_text().splitlines() if "VmHWM" in line]
    (tmp_path / "out/model.safetensors").unlink()
    assert int(peaks[-1].split()[1]) < (80 + 10 * len(os.sched_getaffinity(0))) << 10
