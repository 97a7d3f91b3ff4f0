"""Commands written for llama.cpp's and vLLM's servers."""

import re

import pytest

import tiny
from harness import Server, run

LLAMA_CPP = "-m {model} --alias mine,other -c 512 -np 2 -ngl 0 -fa on --jinja -t 1 -ub 64 -n 3 --temp 0 --no-mmap"
VLLM = (
    "--served-model-name mine --max-model-len 512 --max_num_seqs 2 --gpu-memory-utilization 0.8 --dtype auto "
    "--enable-prefix-caching --max-num-batched-tokens=64 -tp 1 --trust-remote-code --device cpu"
)


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        (LLAMA_CPP, "-fa --jinja --no-mmap"),
        ("--model {model} " + VLLM, "--dtype --enable-prefix-caching -tp --trust-remote-code"),
    ],
    ids=["llama.cpp", "vllm"],
)
def test_a_command_starts_with_its_settings(tmp_path, flags, idle):
    with Server(*(word.format(model=tiny.write(tmp_path)) for word in flags.split())) as server:
        health = server.wait_loaded()
        capacity = health["workers"][0]["capacity"]
        assert (health["model"], health["max_model_len"]) == ("mine", 512)
        assert (capacity["max_running"], capacity["max_prefill_tokens"]) == (2, 64)
        assert re.findall(r"(\S+) has no effect: ", server.log()) == idle.split()
        if "--alias" in flags:
            reply = server.post("/v1/completions", {"model": "other", "prompt": [5], "ignore_eos": True}).json()
            assert (reply["model"], reply["usage"]["completion_tokens"]) == ("mine", 3)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("serve ./no/such/folder --port 0", ["no such model", "./no/such/folder"]),
        ("serve --ssl-keyfile key.pem", ["--ssl-keyfile", "proxy"]),
        ("serve --quantization fp8", ["--quantization", "spillway convert"]),
        ("serve -c many", ["--max-model-len"]),
        ("worker --enable-prefix-caching", ["on by default"]),
        ("worker --prefix-cache", ["--prefix-cache"]),
        ("bench -np 2", ["-np", "--max-running-requests"]),
    ],
)
def test_the_rest_name_what_to_use_and_never_the_opposite(command, words):
    done = run(*command.split())
    done.assert_mistake(*words)
    assert "--no-prefix-cache" not in done.stderr


@pytest.mark.parametrize("command", [["--help"], ["serve", "--help"]])
def test_the_help_opens_with_examples_that_parse(command):
    examples = run(*command).stdout.split("\n\n")[0].splitlines()
    assert examples[0] == "Examples:" and len(examples) > 3
    for example in examples[1:]:
        assert run(*example.strip().split("  ")[0].split()[1:], "--help").returncode == 0, example
