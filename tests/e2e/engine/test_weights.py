"""A model is known by its weights, no token comes from a file that has changed, and a failed start is tried again."""

import contextlib
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

import checkpoints
import tiny
from harness import run, serve, wait_until
from operations import Role

EXACT = ("--deterministic", "--speculation", "off", "--moe-cpu-threads", 1, "--num-tokens", 1024)
MAPPED = (*EXACT, "-ot", "experts=mmap")
SPLIT = ("--device", "cpu,cpu", "--pipeline-parallel-size", 2)
ASK = {"prompt": "t5 t6 t7", "max_tokens": 8, "ignore_eos": True, "temperature": 1, "seed": 3}
# Far longer than a test takes to act on its first token.
LONG = ASK | {"max_tokens": 1000}
WEIGHTS = "model.safetensors"


def complete(server, body=ASK):
    reply = server.post("/v1/completions", body)
    return reply.json()["choices"][0]["text"] if reply.status == 200 else None


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two checkpoints of one size, each with its long reply."""
    folders = [tiny.write(tmp_path_factory.mktemp("weights"), expert_width=2048, seed=seed) for seed in (0, 1)]
    replies = []
    for folder in folders:
        with serve(*EXACT, model=folder) as server:
            replies.append(complete(server, LONG))
    assert replies[0].split()[:8] != replies[1].split()[:8]
    return list(zip(folders, replies, strict=True))


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models[0][0], tmp_path / "model")


@pytest.fixture
def stage():
    """Starts one of a group's two stages."""
    with Role("scheduler") as scheduler, contextlib.ExitStack() as stack:

        def start(number, model, *flags):
            place = ("--scheduler", scheduler.address, "--pipeline-parallel-size", 2, "--pipeline-stage", number)
            served = ("--model", model, "--served-model-name", "tiny", "--device", "cpu")
            return stack.enter_context(Role("worker", *place, *served, *EXACT, *flags))

        yield start


def overwrite(path, source):
    """In place, with the same size and mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def wait_for_reply(server, long_reply):
    wait_until(lambda: (complete(server) or "").split() == long_reply.split()[:8], "a reply from those weights")


def test_copies_are_one_model_and_one_byte_makes_another(folder, tmp_path, stage):
    copy, edited = (shutil.copytree(folder, tmp_path / name) for name in ("copy", "edited"))
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"_name_or_path": "elsewhere"}, sort_keys=True, indent=1))
    data = bytearray((edited / WEIGHTS).read_bytes())
    data[len(data) // 3] ^= 1
    (edited / WEIGHTS).write_bytes(data)
    first, last = stage(1, copy), stage(2, edited)
    assert "differ in the weights (" in first.wait_readiness("unavailable").text
    last.wait_readiness("differ in the weights (")
    shutil.copyfile(folder / WEIGHTS, edited / WEIGHTS)
    first.wait_readiness('"ok"')


def test_weights_that_change_between_their_hash_and_their_load_do_not_serve(models, folder, stage):
    (old, _), (new, _) = models
    first = stage(1, folder)
    first.wait_readiness("no address for stage 2")
    overwrite(folder / WEIGHTS, new / WEIGHTS)
    stage(2, old)
    first.wait_readiness("differ in the weights (")
    assert len(first.lines("changed while it was in use, so it is loaded again")) == 1
    assert not first.lines("the stages are linked")


def test_digests_are_cached_and_inspect_makes_none(folder, tmp_path):
    env, digests = {"XDG_CACHE_HOME": str(tmp_path)}, tmp_path / "spillway/digests"
    assert run("inspect", folder, env=env).returncode == 0 and not digests.exists()
    read, written = [], []
    for damaged in (False, False, True):
        if damaged:
            next(digests.iterdir()).write_text("1 2 3")
        with serve(*EXACT, model=folder, env=env) as server:
            read.append(server.children("worker")[0].io_counters().read_chars)
        written += [entry.read_text() for entry in digests.iterdir()]
    size = (folder / WEIGHTS).stat().st_size
    assert [round((count - read[1]) / size) for count in read] == [1, 0, 1]
    assert written == written[:1] * 3


@pytest.mark.parametrize("flags", [(), SPLIT], ids=["whole", "split"])
def test_a_mapped_checkpoint_that_is_overwritten_gives_no_token_and_is_loaded_again(models, folder, flags):
    (old, old_reply), (new, new_reply) = models
    with serve(*MAPPED, *flags, model=folder, expect="ok") as server:
        workers = server.children("worker")
        events = server.stream("/v1/completions", LONG)
        received = [next(events)]
        # The reply cannot end before the write, however busy the machine is.
        for worker in workers:
            worker.suspend()
        overwrite(folder / WEIGHTS, new / WEIGHTS)
        for worker in workers:
            worker.resume()
        received += events
        text = "".join(choice["text"] for event in received for choice in event.get("choices", []))
        assert "error" in received[-1] and old_reply.startswith(text)
        wait_for_reply(server, new_reply)
        assert f"{folder / WEIGHTS}: the file changed while it was in use" in server.log()

        # An idle worker notices too.
        loads = server.log().count("selected kernels")
        overwrite(folder / WEIGHTS, old / WEIGHTS)
        wait_until(lambda: server.log().count("selected kernels") >= loads + len(workers), "the reload")
        wait_for_reply(server, old_reply)
        assert server.children("worker") == workers


def test_a_rename_over_a_mapped_checkpoint_or_its_deletion_disturbs_nothing(models, folder):
    (_, old_reply), (new, _) = models
    (folder / "link").hardlink_to(folder / WEIGHTS)
    with serve(*MAPPED, model=folder, expect="ok") as server:
        for act in (
            lambda: (folder / WEIGHTS).chmod(0o400),
            lambda: Path(shutil.copy(new / WEIGHTS, folder / "new")).rename(folder / WEIGHTS),
            lambda: shutil.rmtree(folder),
        ):
            act()
            assert complete(server).split() == old_reply.split()[:8]
        assert server.log().count("selected kernels") == 1


def test_a_mapped_checkpoint_that_is_truncated_costs_no_kernel_and_serves_once_mended(models, folder):
    old, old_reply = models[0]
    with serve(*MAPPED, model=folder, expect="ok") as server:
        for _ in range(2):
            events = server.stream("/v1/completions", LONG)
            next(events)
            os.truncate(folder / WEIGHTS, 100_000)
            server.wait_for_health(lambda it: f"{WEIGHTS}: the file is truncated" in (it["reason"] or ""), "the reason")
            events.close()
            shutil.copyfile(old / WEIGHTS, folder / WEIGHTS)
            wait_for_reply(server, old_reply)
        (worker,) = server.health()["workers"]
        assert (worker["status"], worker["warnings"]) == ("ok", [])


@pytest.mark.parametrize("flags", [(), SPLIT], ids=["whole", "split"])
def test_a_checkpoint_that_is_missing_after_a_restart_is_named_and_tried_again(models, folder, flags):
    with serve(*EXACT, *flags, model=folder, expect="ok") as server:
        aside = (folder / WEIGHTS).rename(folder.with_name("aside"))
        (folder / WEIGHTS).symlink_to("nowhere")
        os.kill(server.health()["workers"][-1]["pid"], signal.SIGKILL)
        words = f"{WEIGHTS}: the file is missing"
        server.wait_for_health(lambda health: words in (health["reason"] or ""), words)
        # This spans two retries.
        until = time.monotonic() + 3.5
        while time.monotonic() < until:
            reply = server.post("/v1/completions", ASK)
            assert reply.status == 503 and words in reply.text
            time.sleep(0.02)
        assert server.log().count(f"unavailable: {folder / WEIGHTS}") == 1
        aside.rename(folder / WEIGHTS)
        wait_for_reply(server, models[0][1])


def test_a_stage_whose_load_fails_tries_again_without_a_sign_or_a_leak(folder, stage):
    stage(1, folder)
    last = stage(2, folder, "--memory-ratio", 1e-7)
    refusal, process = last.wait_readiness("--memory-ratio allows").text, psutil.Process(last.pid)
    lines, until = last.lines(), time.monotonic() + 3.5
    while time.monotonic() < until:
        assert last.probe("/readyz").text == refusal
        time.sleep(0.02)
    assert last.lines() == lines
    wait_until(lambda: all(WEIGHTS not in file.path for file in process.open_files()), "the files to be closed")


@pytest.fixture(scope="module")
def below_floor(tmp_path_factory):
    """Random models with quantized routers, in which attention adds its usual part, nothing, and a little."""
    folders = []
    for scale in (1, 0, 0.01):
        source = tmp_path_factory.mktemp("source")
        checkpoints.build("granite", source)
        tensors = {name: it * (scale if "o_proj" in name else 1) for name, it in load_file(source / WEIGHTS).items()}
        save_file(tensors, source / WEIGHTS)
        folders.append(tmp_path_factory.mktemp("coarse") / "model.gguf")
        rule = ("--tensor-type", "ffn_gate_inp=q4_0", "--allow-below-floor", "--no-verify")
        done = run("convert", "--model", source, "--out", folders[-1], "--format", "q8_0", *rule)
        assert done.returncode == 0, done.stderr
    return folders


@pytest.mark.parametrize("flags", [("--max-prefill-length", 3), SPLIT], ids=["whole", "split"])
def test_a_checkpoint_below_a_floor_serves_only_if_its_output_depends_on_its_prompt(below_floor, tmp_path, flags):
    sound, ruined = below_floor[0], shutil.copy(below_floor[1], tmp_path)
    with serve(*flags, model=ruined, expect=None) as server:
        health = server.wait_for_health(lambda it: "ignores its prompt" in (it["reason"] or ""), "the trial")
        assert health["status"] == "unavailable" and "blk.0.ffn_gate_inp.weight" in health["reason"]
        assert server.post("/v1/completions", ASK).status == 503
        # The same files are not loaded over and over.
        loads = server.log().count("selected kernels")
        time.sleep(2)
        assert server.log().count("selected kernels") == loads

        shutil.copyfile(sound, ruined)
        health = server.wait_for_health(lambda it: it["status"] == "ok", "the sound checkpoint")
        assert "precision floor" in health["workers"][0]["warnings"][0]
        assert server.log().count("heeds its prompt") == 1 and complete(server)


def test_a_model_whose_latest_token_far_outweighs_the_rest_passes_the_trial(below_floor):
    with serve(model=below_floor[2], expect="ok") as server:
        assert float(re.search(r"context_effect\W+([\d.]+)", server.log())[1]) < 0.05


def test_a_tokenizer_may_outgrow_the_embedding_only_by_added_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    tokenizer["added_tokens"].append({"id": 256, "content": "<pad>"} | switches)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serve(model=folder, expect="ok") as server:
        refusal = server.post("/v1/completions", ASK | {"prompt": "t5 <pad>"})
        assert refusal.status == 400 and "256" in refusal.text and complete(server)

    tokenizer["added_tokens"].clear()
    tokenizer["model"]["vocab"]["t256"] = 256
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    run("inspect", folder).assert_mistake("the tokenizer has 257 tokens but the embedding 256 rows", "another model's")
