"""`spillway inspect OWNER/NAME` says of a model on the hub what it would say of a copy, and fetches no weights."""

import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

import checkpoints
import gguf_files
import tiny
from hub_checks import assert_as_for_a_copy, inspect, offer
from mock_hub import MODEL, Cut, Flip, Status


def test_safetensors_give_only_their_headers(hub):
    # Its global scales are divisors, for which the zeros of a sparse file would not do.
    checkpoints.build("mixtral-nvfp4", hub.folder)
    assert_as_for_a_copy(hub, MODEL)
    shards = sorted(hub.folder.glob("*.safetensors"))
    assert [hub.reach()[s.name] for s in shards] == [8 + struct.unpack("<Q", s.read_bytes()[:8])[0] for s in shards]
    hub.has_ranges = False
    assert_as_for_a_copy(hub, MODEL)

    shards[0].write_bytes(shards[0].read_bytes()[:-1])
    inspect(hub, MODEL).assert_mistake(f"{MODEL}/{shards[0].name}", "truncated")
    inspect(hub, "someone/else").assert_mistake("someone/else", "Not Found")
    inspect(hub, MODEL, HF_HUB_OFFLINE="1").assert_mistake("not complete in the hub cache")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_headers_and_small_files_survive_what_a_download_does(hub, has_ranges):
    tiny.write(hub.folder)
    hub.has_ranges = has_ranges
    hub.fail("config.json", Flip())
    hub.fail("tokenizer.json", Status(429, {"Retry-After": 0}))
    hub.fail("model.safetensors", Status(200), Cut(0, stalls=True), on="range")
    assert_as_for_a_copy(hub, MODEL, HF_HUB_DOWNLOAD_TIMEOUT="2")
    assert not any(hub.faults.values())


def test_a_dry_run_of_convert_plans_from_the_headers(hub):
    checkpoints.build("flash-next-fp8", hub.folder)
    flags = ("convert", "--format", "nvfp4", "--dry-run", "--json", "--model")
    remote, local = (json.loads(offer(hub, *flags, model).stdout) for model in (MODEL, hub.folder))
    # The notes name paths.
    assert remote | {"notes": None} == local | {"model": MODEL, "notes": None}
    assert all(hub.reach()[shard.name] < shard.stat().st_size / 10 for shard in hub.folder.glob("*.safetensors"))


def test_a_gguf_header_is_fetched_in_growing_pieces(hub):
    metadata = gguf_files.LETTERS | {"general.description": "long " * 300_000}
    gguf_files.tiny(hub.folder / "tiny-Q8_0.gguf", metadata, per_shard=6)
    assert_as_for_a_copy(hub, f"{MODEL}:Q8_0")
    inspect(hub, f"{MODEL}:Q4_K_M").assert_mistake("only Q8_0")


def test_rotary_divisors_beyond_the_fetched_piece_are_not_taken_for_zeros(hub):
    tokens = {"tokenizer.ggml.tokens": [f"t{n}" for n in range(20_000)], "tokenizer.ggml.scores": [0.0] * 20_000}
    path = gguf_files.tiny(hub.folder / "tiny-F32.gguf", gguf_files.LETTERS | tokens, extra=("rope_freqs.weight",))
    assert_as_for_a_copy(hub, MODEL)
    assert hub.reach()[path.name] < path.stat().st_size - 64


def test_a_diff_takes_only_the_header_of_a_file_on_the_hub(hub, tmp_path):
    hub.folder.mkdir()
    published, own = hub.folder / "model.q4nx", tmp_path / "own.q4nx"
    for path, tile in ((published, 8704), (own, 9216)):
        save_file({"lm_head.weight": np.zeros((8, 2, tile), np.int8)}, path)
    for model in (MODEL, f"{MODEL}:model.q4nx"):
        (difference,) = json.loads(inspect(hub, own, "--diff", model).stdout)["differences"]
        assert [difference[side]["shape"][-1] for side in "ab"] == [9216, 8704]
    assert hub.reach() == {published.name: 8 + struct.unpack("<Q", published.read_bytes()[:8])[0]}
    result = inspect(hub, published, "--diff", MODEL, "--verify")
    result.assert_mistake("--verify", "not on this machine")
