"""`--config`: settings for the server and for each model."""

import re
import tomllib

import pytest

import tiny
from harness import ROOT, run, serve

CONFIG = """\
# Réglages
api-key-file = "keys.txt"
max-model-len = 512
max_output_tokens = 3
max-running-requests = 2
port = 1

[models.plain]

[models."own.1"]
model = "plain"
aliases = ["gpt-4o", "mine"]
chat-template = "own.jinja"
max-model-len = 256
max-output-tokens = 5
temperature = 2
top-k = 1
"""
HELLO = {"messages": [{"role": "user", "content": "t5"}]}


def save(path, text, encoding):
    path.write_bytes(text.encode() if encoding == "plain" else ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding))


@pytest.mark.parametrize("encoding", ["plain", "utf-8", "utf-16-le"])
def test_each_model_gets_its_settings_however_the_files_are_saved(tmp_path, encoding):
    tiny.write(tmp_path / "plain")
    save(tmp_path / "spillway.toml", CONFIG, encoding)
    save(tmp_path / "keys.txt", "# Staff\nfirst\n\n second \n", encoding)
    save(tmp_path / "own.jinja", "t7\n{{ messages[0].content }} t8\n", encoding)
    env = {"SPILLWAY_MAX_RUNNING_REQUESTS": "3"}
    with serve("--config", tmp_path / "spillway.toml", env=env, expect=None) as server:
        server.api_key = "second"
        server.wait_for_health(lambda health: health["status"] == "ok", "the first model")
        keys = (None, "# Staff", "first")
        assert [server.get("/v1/models", {"Authorization": None, "x-api-key": key}).status for key in keys] == [
            401,
            401,
            200,
        ]
        assert server.post("/tokenize", HELLO | {"model": "mine"}).json()["tokens"] == [7, 5, 8]
        assert "no chat template" in server.post("/v1/chat/completions", HELLO).text

        def complete(**fields):
            return server.post("/v1/completions", {"prompt": [5], "ignore_eos": True, **fields}).json()

        own, greedy = complete(model="gpt-4o"), complete(temperature=0, max_tokens=5)
        assert (own["model"], greedy["model"]) == ("own.1", "plain") and own["choices"] == greedy["choices"]
        assert complete()["usage"]["completion_tokens"] == 3
        sizes = {
            it["model"]: (it["capacity"]["max_model_len"], it["capacity"]["max_running"])
            for it in server.health()["workers"]
        }
        assert sizes == {"plain": (512, 3), "own.1": (256, 3)}
        assert "more than once" not in server.log()


def test_the_command_line_chooses_the_default_among_the_tables(tmp_path):
    tiny.write(tmp_path / "m")
    (tmp_path / "c.toml").write_text('[models.a]\nmodel = "m"\n[models.b]\nmodel = "m"\n')
    with serve("--config", tmp_path / "c.toml", model="b") as server:
        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["b", "a"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\napi-keys = 'sesame'", ["line 2", "`api-key`"]),
        ("api-key-file = 'absent'", ["line 1", "absent", "cannot read"]),
        ("api-key-file = 'blank'", ["line 1", "no key"]),
        ("[models.a]\n\nchat-template = 'broken'", ["line 3", "compiled"]),
        ("\n[models.a]\npipeline-parallel-size = 2", ["line 2", "--device"]),
        ("[models.a]\napi-key = 'sesame'", ["line 2", "whole server"]),
        ("[models.a]\n[models.b]\naliases = ['a']", ["two models are named a"]),
    ],
)
def test_a_mistake_opens_no_server(tmp_path, text, words):
    (tmp_path / "blank").write_text("\n# None yet\n")
    (tmp_path / "broken").write_text("{% if %}")
    save(tmp_path / "c.toml", text, "utf-8")
    done = run("serve", "--port", 0, env={"SPILLWAY_CONFIG": str(tmp_path / "c.toml")})
    done.assert_mistake(*words)
    assert "sesame" not in done.stderr


def test_the_manuals_example_is_served(tmp_path):
    [example] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/config.md").read_text(), re.S)
    tables = tomllib.loads(example)["models"]
    example = example.replace(tables["coder"]["model"], str(tiny.write(tmp_path / "m"))).replace("131072", "512")
    (tmp_path / "c.toml").write_text(example)
    (tmp_path / "keys.txt").write_text("sesame")
    (tmp_path / "granite.jinja").write_text("t1")
    env = {"HF_HUB_CACHE": str(tmp_path / "empty")}
    with serve("--config", tmp_path / "c.toml", "--host", "127.0.0.1", env=env, expect=None) as server:
        server.api_key = "sesame"
        health = server.wait_for_health(lambda health: health["status"] == "ok", "the first model")
        assert [(it["name"], it["idle_unload"]) for it in health["models"]] == [("coder", 900), ("small", None)]
