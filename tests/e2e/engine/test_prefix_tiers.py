"""Prefixes that come back from RAM or disk give what a cold run gives, to the bit."""

import random
import signal
import stat

import psutil
import pytest

import checkpoints
from device import FLAGS
from harness import serve, wait_until

# The KV cache holds one conversation.
SMALL = [*FLAGS, "--deterministic", "--num-tokens", 384, "--max-running-requests", 1]
PROMPTS = [random.Random(seed).choices(range(checkpoints.VOCABULARY), k=330) for seed in range(3)]
WHOLE = 320


def complete(server, prompt, **more):
    """The reply's tokens with their log-probabilities, and how much of the prompt was cached."""
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    reply = server.post("/v1/completions", body | more)
    assert reply.status == 200, reply.text
    (choice,), usage = reply.json()["choices"], reply.json()["usage"]
    return (choice["token_ids"], choice["logprobs"]["token_logprobs"]), usage["prompt_tokens_details"]["cached_tokens"]


def restored_bytes(server, tier):
    lines = server.get("/metrics").text.splitlines()
    name = "spillway_prefix_restored_bytes_total"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name) and f'tier="{tier}"' in line)


@pytest.mark.parametrize("name", ["qwen3.6-moe-fp8", "gpt-oss-mxfp4", "flash-next-fp8", "glm-5-fp8"])
def test_a_conversation_outlives_the_cache_and_the_server(tmp_path, name):
    model, folder = tmp_path / "model", tmp_path / "cache"
    model.mkdir()
    checkpoints.build(name, model)
    with serve(*SMALL, "--prefix-cache-dir", folder, model=model, expect="ok") as server:
        cold = [complete(server, prompt) for prompt in PROMPTS]
        assert [cached for _, cached in cold] == [0, 0, 0]
        warm = [(reply, WHOLE) for reply, _ in cold]
        assert complete(server, PROMPTS[0]) == warm[0]
        assert restored_bytes(server, "ram") > 0 == restored_bytes(server, "disk")
        last = complete(server, PROMPTS[1][::-1])[0]

    files = list((folder / "prefixes").iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE((folder / "prefixes").stat().st_mode) == 0o700
    with serve(*SMALL, "--prefix-cache-dir", folder, "--prefix-cache-ram", 0, model=model, expect="ok") as server:
        assert complete(server, PROMPTS[1][::-1]) == (last, WHOLE), "the stop wrote what was still cached"
        assert [complete(server, prompt) for prompt in PROMPTS] == warm
        assert restored_bytes(server, "disk") > 0
        assert complete(server, PROMPTS[0], cache_salt="other") == cold[0]


def test_a_kill_torn_files_and_other_weights_change_no_reply(tmp_path):
    model, other, folder = (tmp_path / name for name in ("model", "other", "cache"))
    for path in (model, other):
        path.mkdir()
        checkpoints.build("qwen3-tied", path)
    weights = other / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)

    flags = [*SMALL, "--prefix-cache-dir", folder, "--prefix-cache-disk", "1GiB"]
    with serve(*flags, model=model, expect="ok") as server:
        cold = [complete(server, prompt)[0] for prompt in PROMPTS]
        wait_until(lambda: len(list(folder.glob("*/*.kv"))) >= 10, "two conversations on disk")
        (worker,) = server.children("worker")
        worker.send_signal(signal.SIGKILL)
        newest = max(folder.glob("*/*.kv"), key=lambda path: path.stat().st_mtime_ns)
        newest.write_bytes(newest.read_bytes()[:100])
        replies, cached = zip(*(complete(server, prompt) for prompt in PROMPTS), strict=True)
        assert (list(replies), cached) == (cold, (WHOLE, 0, 0))
    with serve(*flags, model=other, expect="ok") as server:
        assert complete(server, PROMPTS[0])[1] == 0


def test_a_disk_that_takes_half_a_file_fails_no_request(tmp_path):
    checkpoints.build("qwen3-tied", tmp_path)
    folder = tmp_path / "cache"
    with serve(*SMALL, "--prefix-cache-dir", folder, "--prefix-cache-ram", 0, model=tmp_path, expect="ok") as server:
        (worker,) = server.children("worker")
        worker.rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
        cold = [complete(server, prompt)[0] for prompt in PROMPTS]
        server.wait_for_health(lambda it: "cannot be written" in str(it["workers"][0]["warnings"]), "the warning")
        assert [complete(server, prompt)[0] for prompt in PROMPTS] == cold and worker.is_running()
    assert not list(folder.glob("*/*"))


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    checkpoints.build("qwen3-tied", tmp_path)
    with serve(*FLAGS, "--prefix-cache-dir", tmp_path / "config.json", model=tmp_path, expect="unavailable") as server:
        assert "config.json" in server.get("/health").text and "--prefix-cache-dir" in server.get("/health").text
