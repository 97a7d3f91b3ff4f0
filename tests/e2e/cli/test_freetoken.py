"""Commands written for FreeToken's `serve`."""

import re

import pytest

import scripted
from harness import SERVING, Process, Server, free_port, run

SHORT = "--model {model} --port {port} --moe-backend auto --max-running-requests 4 --memory-ratio 0.85"
LONG = (
    "--model-path {model} --dtype bfloat16 --attention-backend triton --moe-strategy offload --moe-cpu-threads 17 "
    "--moe-cache-mem 20GiB --moe-cache-scope unified --moe-cache-split equal --num-tokens 33058 --page-size 1 "
    "--max-seq-len-override 33024 --max-prefill-length 8192 --max-running-requests 1 --cuda-graph-max-bs 0 "
    "--max-output-tokens 256 --memory-ratio 0.9 --expert-load serial --cache-type naive --enable-cache-report "
    "--sampling-defaults none --reasoning-parser off --host 127.0.0.1 --port {port}"
)
IDLE = "dtype attention-backend moe-cache-scope moe-cache-split cuda-graph-max-bs expert-load enable-cache-report"
# Long enough to fill a page of the prefix cache.
SYSTEM = {"role": "system", "content": "You are a helpful assistant. " * 12}
QUESTION = {"messages": [SYSTEM, {"role": "user", "content": "What is the capital of France?"}]}


class Verbatim(Server):
    """`serve` with these flags and no others."""

    def __init__(self, flags, model, api_key):
        self.port, self.api_key = free_port(), api_key
        self.url = f"http://127.0.0.1:{self.port}"
        words = [word.format(model=model, port=self.port) for word in flags.split()]
        Process.__init__(self, "serve", *words, env={"FREETOKEN_API_KEY": api_key})


@pytest.mark.parametrize(
    ("flags", "running", "idle", "key"),
    [(SHORT, 4, "", "sesame"), (LONG, 1, f"{IDLE} page-size", None)],
    ids=["short", "long"],
)
def test_a_command_starts_and_answers(smollm2, flags, running, idle, key):
    with Verbatim(flags, smollm2, key) as server:
        health = server.wait_loaded()
        assert health["status"] in SERVING and health["workers"][0]["capacity"]["max_running"] == running
        assert re.findall(r"--(\S+) has no effect: ", server.log()) == idle.split()
        assert server.get("/v1/models", {"Authorization": None}).status == (401 if key else 200)
        request = QUESTION | {"temperature": 0, "max_tokens": 8}
        first, second = (server.post("/v1/chat/completions", request).json() for _ in range(2))
        assert "Paris" in first["choices"][0]["message"]["content"]
        assert (second["usage"]["prompt_tokens_details"]["cached_tokens"] == 0) == ("naive" in flags)


def test_sampling_defaults_and_the_reasoning_parser_can_be_turned_off():
    tokenizer, template = scripted.byte_tokenizer(added=["<think>", "</think>"]), "{# <think> </think> #}"
    metadata = scripted.model_metadata(
        tokenizer, template + scripted.TEMPLATE, defaults={"temperature": 0.5, "top_k": 20}
    )
    with scripted.cluster(metadata, gateway=["--sampling-defaults", "none", "--reasoning-parser", "off"]) as cluster:
        cluster.worker.say("<think>Hm</think>Paris")
        reply = cluster.server.post("/v1/chat/completions", QUESTION).json()
        assert reply["choices"][0]["message"]["content"] == "<think>Hm</think>Paris"
        assert (cluster.worker.last.sampling.temperature, cluster.worker.last.sampling.top_k) == (0, 0)


@pytest.mark.parametrize(
    "flags",
    [
        '--hf-overrides {"rope_theta":1}',
        "--dummy-weight",
        "--model-source modelscope",
        "--dtype float32",
        "--online-quant fp8",
        "--kv-cache-dtype fp8_e5m2",
        "--moe-skip-minw 0.1",
        "--anthropic-inline-system fold",
        "--tool-call-parser hunyuan",
        "--reasoning-parser hunyuan",
    ],
)
def test_a_flag_that_would_change_the_output_is_refused(flags):
    run("serve", *flags.split()).assert_mistake(flags.split()[0])


@pytest.mark.parametrize("flags", ["--gpu GPU-1f", "--cache-type lru", "--num-pages", "--moe-cache-rate 2"])
def test_a_bad_value_gets_one_line(flags):
    run("serve", *flags.split()).assert_mistake(flags.split()[0])
