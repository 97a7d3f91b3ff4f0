"""Several models on one port: loading on demand, eviction, unloading, and what survives kills."""

import contextlib
import http.client
import json
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy
import openai
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import tiny
from harness import Server, free_port, run, serve, wait_until

NAMES = "abc"
ONE_AT_A_TIME = ("--max-loaded-models", 1, "--deterministic", "--moe-cpu-threads", 1)
BODY = {"prompt": [5, 6, 7], "max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(NAMES):
        model = tiny.write(folder / name, seed=seed)
        (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    return folder


@pytest.fixture(scope="module")
def texts(folder):
    """What each model says when it is served alone."""
    texts = {}
    for name in NAMES:
        with serve(*ONE_AT_A_TIME, model=folder / name) as server:
            texts[name] = complete(server, name)
    assert len(set(texts.values())) == len(NAMES)
    return texts


def serve_all(folder, *flags, **options):
    return serve(*(word for name in NAMES for word in ("--model", folder / name)), *flags, **options)


def complete(server, name):
    reply = server.post("/v1/completions", BODY | {"model": name})
    assert reply.status == 200 and name in (None, reply.json()["model"]), reply.text
    return reply.json()["choices"][0]["text"]


def loaded(server):
    return "".join(model["name"] for model in server.health()["models"] if model["state"] != "unloaded")


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.Error):
            process.resume()


def test_models_load_on_demand_and_the_least_recently_used_makes_room(folder, texts):
    with serve_all(folder, *ONE_AT_A_TIME, "--max-loaded-models", 2, "--api-key", "sesame", expect="ok") as server:
        listed = server.get("/v1/models").json()["data"]
        assert [(model["id"], model["max_model_len"]) for model in listed] == [("a", 1024), ("b", None), ("c", None)]
        for name, resident in [("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), (None, "ab")]:
            assert complete(server, name) == texts[name or "a"]
            assert loaded(server) == resident and len(server.children("worker")) == 2
        assert server.post("/tokenize", {"model": "c", "prompt": "t9"}).json()["tokens"] == [9]
        assert loaded(server) == "ac" and server.health()["status"] == "ok"
        metrics = server.get("/metrics").text
        assert 'worker="worker-2"' in metrics and "worker-1" not in metrics

        message = {"model": "claude-opus-4-5", "max_tokens": 1, "messages": [{"role": "user", "content": "t5"}]}
        assert server.post("/v1/messages", message).json()["model"] == "a"
        for name in (str(folder / "b"), "../b", "someone/model"):
            refused = server.post("/v1/completions", BODY | {"model": name})
            assert refused.status == 404 and "`a`, `b`, `c`" in refused.text
        assert server.post("/models/unload", {}, {"Authorization": None}).status == 401
        assert server.post("/models/unload", {"name": "a"}).status == 400

        remote = ("--url", server.url, "--api-key", "sesame")
        running = json.loads(run("ps", *remote, "--json").stdout)["models"]
        assert [(it["name"], it["devices"], it["host_bytes"] > 0) for it in running] == [
            (n, ["cpu"], True) for n in "ac"
        ]
        run("unload", "d", *remote).assert_mistake("no such model")
        run("unload", "--url", server.url).assert_mistake("API key")
        assert run("unload", "c", *remote).stdout == "Unloaded c.\n" and loaded(server) == "a"
        assert json.loads(run("unload", *remote, "--json").stdout) == {"unloaded": ["a"]}
        assert not server.children("worker") and run("ps", *remote).stdout == "No model is loaded.\n"
        assert server.post("/models/load", {"model": "b"}).json() == {"loaded": "b"}
        assert "Not serving" not in server.log() and "is lost" not in server.log()


def test_a_lone_model_that_idles_is_unloaded_and_comes_back(folder, texts):
    with serve(*ONE_AT_A_TIME, "--idle-unload", 1, model=folder / "a", expect=None) as server:
        server.wait_for_health(lambda health: health["status"] == "ok", "the model")
        for _ in range(2):
            while loaded(server):
                assert server.get("/readyz").status == 200
            assert not server.children("worker")
            server.wait_for_health(lambda health: health["status"] == "ok" and not health["workers"], "no worker")
            assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["a"]
            assert complete(server, None) == texts["a"]


def test_running_requests_finish_first_and_waiting_ones_get_keep_alives(folder, texts):
    with serve_all(folder, *ONE_AT_A_TIME, "--stream-keep-alive", 1) as server, ThreadPoolExecutor() as pool:
        with contextlib.ExitStack() as streams:
            with frozen(server.children("worker")[0]):
                running = pool.submit(complete, server, "a")
                server.wait_for_health(lambda health: health["models"][0]["running_requests"], "the first request")
                request = server.open("POST", "/v1/completions", BODY | {"model": "b", "stream": True})
                response = streams.enter_context(request)
                assert (response.status, response.readline()) == (200, b": keep-alive\n")
                assert loaded(server) == "a" and server.get("/readyz").status == 200
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        assert "".join(event["choices"][0]["text"] for event in events) == texts["b"]
        assert running.result() == texts["a"]


def test_a_model_that_fails_harms_no_other_and_is_tried_again(folder, texts, tmp_path):
    cut, spoilt = (shutil.copytree(folder / "b", tmp_path / name) for name in ("cut", "spoilt"))
    (cut / "model.safetensors").write_bytes(b"cut")
    tensors = load_file(spoilt / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"] * numpy.nan}, spoilt / "model.safetensors")
    flags = [word for model in (folder / "a", cut, tmp_path / "gone", spoilt) for word in ("--model", model)]
    with serve(*flags, *ONE_AT_A_TIME, "--stream-keep-alive", 1, expect="ok") as server:
        [worker] = server.children("worker")
        for name, words in [("cut", "model.safetensors"), ("gone", "no such model")]:
            refused = server.post("/v1/completions", BODY | {"model": name})
            assert refused.status == 503 and words in refused.text
        assert server.children("worker") == [worker]

        # These wait until their streams have begun, so the failure has to reach each client as an event.
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        ask = {"model": "spoilt", "stream": True, "messages": [{"role": "user", "content": "t5"}]}
        with ThreadPoolExecutor() as pool:
            with frozen(worker):
                running = pool.submit(complete, server, "a")
                server.wait_for_health(lambda health: health["models"][0]["running_requests"], "the first request")
                calls = [
                    pool.submit(chat.chat.completions.create, **ask),
                    pool.submit(chat.responses.create, model="spoilt", input="t5", stream=True),
                    pool.submit(claude.messages.create, max_tokens=4, **ask),
                ]
                streams = [call.result() for call in calls]
            for stream in streams:
                with pytest.raises((openai.APIError, anthropic.APIError), match="NaN"):
                    list(stream)
            assert running.result() == texts["a"]

        assert complete(server, "a") == texts["a"]
        health = server.health()
        assert health["status"] == "ok" and [it["status"] for it in health["models"]] == ["ok", *["unavailable"] * 3]
        for model in (cut, spoilt):
            shutil.copy(folder / "b/model.safetensors", model)
        assert complete(server, "cut") == texts["b"]
        wait_until(lambda: server.post("/v1/completions", BODY | {"model": "spoilt"}).status == 200, "another try")


def test_a_default_that_cannot_load_leaves_the_others_ready(folder, texts, tmp_path):
    (shutil.copytree(folder / "a", tmp_path / "cut") / "model.safetensors").write_bytes(b"cut")
    with serve("--model", folder / "b", *ONE_AT_A_TIME, model=tmp_path / "cut", expect=None) as server:
        health = server.wait_for_health(lambda health: health["status"] == "degraded", "the failure")
        assert "model.safetensors" in health["reason"] and complete(server, "b") == texts["b"]


def test_each_model_has_its_own_stages(folder, texts):
    with serve_all(folder, *ONE_AT_A_TIME, "--device", "cpu,cpu", "--pipeline-parallel-size", 2) as server:
        assert [complete(server, name) for name in "ba"] == [texts["b"], texts["a"]]
        server.wait_for_health(lambda health: len(health["workers"]) == 2 and len(health["groups"]) == 1, "one group")


def test_no_request_is_lost_or_misrouted_under_load_and_kills(folder, texts):
    with serve_all(folder, *ONE_AT_A_TIME, "--max-loaded-models", 2) as server, ThreadPoolExecutor(6) as pool:

        def resting_memory():
            assert run("unload", "--url", server.url).returncode == 0 and not server.children("worker")
            return sum(process.memory_info().rss for process in server.family())

        assert [complete(server, name) for name in NAMES] == list(texts.values())
        level, done, replies = resting_memory(), threading.Event(), []

        def client(names):
            chooser = random.Random(names)
            while not done.is_set():
                name = chooser.choice(names)
                assert complete(server, name) == texts[name]
                replies.append(name)

        def await_replies():
            first = len(replies)
            wait_until(lambda: set(replies[first:]) == set(NAMES) or any(it.done() for it in clients), "each model")

        clients = [pool.submit(client, names) for names in ("a", "b", "c", "ab", "bc", "abc")]
        try:
            for role in ("worker", "scheduler", "worker", "scheduler"):
                await_replies()
                for process in server.children(role):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            await_replies()
        finally:
            done.set()
        for each in clients:
            each.result()
        assert len(replies) > 3 * server.log().count("loading ")
        assert resting_memory() < level + (32 << 20)


def test_a_new_gateway_takes_over_what_is_loaded_and_deaths_are_counted(folder, texts):
    with serve_all(folder, *ONE_AT_A_TIME) as server:
        assert complete(server, "b") == texts["b"]
        [worker], [gateway] = server.children("worker"), server.children("gateway")
        gateway.kill()
        with contextlib.suppress(http.client.HTTPException):
            server.wait_for_health(lambda health: health["gateway"]["pid"] != gateway.pid, "a new gateway")
        assert complete(server, "b") == texts["b"] and server.children("worker") == [worker]
        assert server.get("/readyz").status == 200
        worker.send_signal(signal.SIGKILL)
        health = server.wait_for_health(lambda health: health["workers"][0]["restarts"], "the restart")
        failure = health["workers"][0]["last_failure"]
        assert "SIGKILL" in failure["reason"] and 0 <= time.time() - failure["time"] < 300
        assert [complete(server, name) for name in "bc"] == [texts["b"], texts["c"]]


def test_a_lone_gateway_says_that_it_cannot_unload():
    with Server("--scheduler", f"127.0.0.1:{free_port()}", role="gateway") as gateway:
        gateway.wait_for_health(bool, "the gateway")
        run("unload", "--url", gateway.url).assert_mistake("spillway serve")
