"""The command line: a mistake in it exits with one clear line, and each flag has a variable."""

import socket

import pytest

from harness import Process, run, serve, wait_until


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("serve --prot 1", ["--prot", "--port"]),
        ("serv", ["serv", "serve"]),
        ("serve --port", ["--port"]),
        ("serve --port 65536", ["--port", "65536"]),
        ("serve --device cpu,tpu", ["tpu", "cuda:N"]),
        ("serve --moe-strategy fast", ["fast", "offload"]),
        ("serve --vram-limit 16", ["--vram-limit", "16GiB"]),
        ("serve --memory-ratio 1.5", ["--memory-ratio", "at most 1"]),
        ("serve --num-tokens 1", ["--num-tokens", "from 2"]),
        ("serve --max-running-requests 5000", ["--max-running-requests", "to 4096"]),
        ("bench --max-prefill-length 100000000", ["--max-prefill-length", "to 1048576"]),
        ("serve --max-running-requests -1", ["--max-running-requests", "whole number"]),
        ("serve --moe-cache-size 8 --moe-cache-mem 1GiB", ["--moe-cache-size", "--moe-cache-mem"]),
        ("serve --api-key=", ["--api-key", "empty"]),
        ("serve --port 0 --model ./no/such/folder", ["no such model", "./no/such/folder"]),
        ("worker --model ./no/such/folder", ["no such model"]),
        ("serve --device cpu,cpu,cpu --pipeline-parallel-size 2", ["multiple of 2", "--device"]),
        ("bench --pipeline-parallel-size 2", ["multiple of 2", "--device"]),
        ("chat --url 127.0.0.1:1 --layer-split 1,1", ["--layer-split", "--url"]),
        ("worker --tensor-parallel-size 2", ["--pipeline-parallel-size", "docs/multi-gpu.md"]),
        ("gateway --scheduler nowhere", ["--scheduler", "HOST:PORT"]),
        ("parity --device cpu --filter nothing", ["--filter"]),
        ("parity --device hip:0", ["hip:0"]),
    ],
)
def test_a_mistake_exits_with_one_line(command, words):
    run(*command.split()).assert_mistake(*words)


def test_a_folder_that_holds_no_model_is_a_mistake(tmp_path):
    folder = tmp_path / "模型 and\na new line"
    folder.mkdir()
    run("serve", "--port", 0, "--model", folder).assert_mistake("模型", "config.json")


@pytest.mark.parametrize("role", ["serve", "gateway", "scheduler"])
def test_a_taken_port_is_a_mistake(role):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run(role, "--port", port).assert_mistake(f"127.0.0.1:{port}", "--port")


def test_a_bad_variable_is_a_mistake():
    run("serve", env={"SPILLWAY_PIN_LIMIT": "plenty"}).assert_mistake("--pin-limit", "plenty")


def test_help_names_variables_but_not_their_values():
    result = run("serve", "--help", env={"SPILLWAY_API_KEY": "sesame"})
    assert result.returncode == 0 and "SPILLWAY_API_KEY" in result.stdout and "sesame" not in result.stdout


def test_variables_reach_every_role_and_flags_beat_them(smollm2):
    env = {
        "SPILLWAY_MODEL": str(smollm2),
        "SPILLWAY_DEVICE": "hip:0,hip:1",
        "SPILLWAY_NUM_TOKENS": "512",
        "SPILLWAY_MAX_OUTPUT_TOKENS": "3",
        "SPILLWAY_SERVED_MODEL_NAME": "from-variable",
    }
    with serve("--device", "cpu", "--served-model-name", "from-flag", env=env, expect="ok") as server:
        (model,) = server.get("/v1/models").json()["data"]
        assert model["id"] == "from-flag" and 256 < model["max_model_len"] <= 512
        reply = server.post("/v1/completions", {"prompt": "Once upon", "ignore_eos": True}).json()
        assert reply["usage"]["completion_tokens"] == 3


def test_port_0_takes_a_free_port_and_says_which(smollm2):
    with Process("serve", "--port", 0, "--device", "cpu", "--model", smollm2 / "model.safetensors") as process:
        wait_until(lambda: "\ncurl " in process.log(), "the example request")
        ports = {connection.laddr.port for connection in process.children("gateway")[0].net_connections()}
        assert any(f"http://127.0.0.1:{port}/v1/" in process.log() for port in ports)
