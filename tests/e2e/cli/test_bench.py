"""`spillway bench`: what it counts and how it fails. How fast anything runs is not tested."""

import contextlib
import http.server
import json
import threading

import pytest
from safetensors.torch import load_file

import checkpoints
from harness import Process, free_port, run, serve, wait_until

KEY = "open-sesame"
QUIET = ("--device", "cpu", "--log-level", "error")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model with a KV cache, recurrent state and experts."""
    folder = tmp_path_factory.mktemp("hybrid")
    checkpoints.build("qwen3.6-moe-fp8", folder)
    return folder


@pytest.fixture(scope="module")
def guarded(model):
    # A rejected draft counts as a decoded token, and random prompts sometimes give prompt lookup a match.
    with serve("--api-key", KEY, "--num-tokens", 256, "--speculation", "off", model=model) as server:
        yield server


def report(*arguments, env=None):
    done = run("bench", "--json", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_reads_are_those_of_the_checkpoint(model, guarded):
    config = json.loads((model / "config.json").read_text())["text_config"]
    tensors = {name: tensor for shard in model.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    sizes = {
        name: 4 * tensor.numel() if "scale" in name else tensor.nbytes
        for name, tensor in tensors.items()
        if name.startswith(("model.language_model.layers.", "lm_head.")) and tensor.dim() == 2
    }
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    layers = config["num_hidden_layers"]
    attending = sum(name.endswith("self_attn.k_proj.weight") for name in sizes)
    history = sum(tensor[..., 1:].numel() for name, tensor in tensors.items() if name.endswith("conv1d.weight"))
    memory = config["linear_num_value_heads"] * config["linear_key_head_dim"] * config["linear_value_head_dim"]
    assert guarded.health()["workers"][0]["reads"] == {
        "dense_bytes": sum(sizes.values()) - routed,
        "expert_bytes": routed // (layers * config["num_experts"]),
        "experts": layers * config["num_experts"],
        "experts_per_token": layers * config["num_experts_per_tok"],
        "kv_bytes_per_token": attending * 2 * config["num_key_value_heads"] * config["head_dim"] * 2,
        "state_bytes_per_sequence": 4 * (history + (layers - attending) * memory),
    }


def test_a_running_server_is_measured_with_decode_apart_from_prefill(guarded):
    def tokens():
        work = guarded.health()["workers"][0]["work"]
        return [work[phase]["tokens"] if work else 0 for phase in ("prefill", "decode")]

    before = tokens()
    # A variable meant for the server is no conflict.
    found = report("--url", guarded.url + "/v1", "--api-key", KEY, "--rounds", 2, "20:9:1", env={"SPILLWAY_MODEL": "x"})
    assert tokens() == [before[0] + 3 * 20, before[1] + 3 * 8]

    (worker,), (case,) = found["workers"], found["cases"]
    reads, limit, bandwidth = worker["reads"], case["limit"], worker["bandwidths"]["memory"]
    weights = reads["dense_bytes"] + reads["experts_per_token"] * reads["expert_bytes"]
    step = weights + (21 + 28) / 2 * reads["kv_bytes_per_token"] + reads["state_bytes_per_sequence"]
    assert (limit["device_bytes_per_step"], limit["missed_bytes_per_step"]) == (pytest.approx(step), 0)
    assert limit["decode_tok_s"] == pytest.approx(bandwidth / step)
    assert case["share_of_limit"] == pytest.approx(case["decode_tok_s"] / limit["decode_tok_s"])
    assert case["case"] == "20:9:1" and case["undisturbed"] and case["decode"]["hit_rate"] is None


@contextlib.contextmanager
def scripted_gpu(bandwidths, last_event=None):
    """A server whose every decode step reads 3.6 GB, hits 240 experts, fetches 30 and runs 50 on the CPU."""
    expert = 3_000_000
    done = {"prefill": 0, "decode": 0}

    def phase(tokens, hits, pulls, cpu_runs):
        each = {"hits": hits, "pulls": pulls, "cpu_runs": cpu_runs}
        each |= {"pulled_bytes": pulls * expert, "cpu_bytes": cpu_runs * expert}
        experts = {name: count * tokens for name, count in each.items()}
        return {"steps": tokens, "tokens": tokens, "context_tokens": 0, "experts": experts}

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, text):
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{text}".encode())

        def do_GET(self):
            reads = {"dense_bytes": 2_640_000_000, "expert_bytes": expert, "experts": 10240, "experts_per_token": 320}
            reads |= {"kv_bytes_per_token": 0, "state_bytes_per_sequence": 0}
            work = {"prefill": phase(done["prefill"], 1, 7, 2), "decode": phase(done["decode"], 240, 30, 50)}
            work |= {f"{source}_drafts": {"drafted": 0, "accepted": 0} for source in ("lookup", "head")}
            worker = {"id": "w", "device": "cuda:0", "status": "ok", "reads": reads, "bandwidths": bandwidths}
            model = {"model": "m", "max_model_len": 99, "vocab_size": 9}
            self.reply(json.dumps({"status": "ok", **model, "workers": [worker | {"work": work}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            done["prefill"] += len(body["prompt"])
            done["decode"] += body["max_tokens"] - 1
            events = [{"choices": [{"token_ids": [0]}]}] * body["max_tokens"]
            events[-1] = last_event or events[-1]
            self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(("cpu", "limit"), [(92e9, f"{1 / (3.6 / 3000 + 0.24 / 144):.1f}"), (None, "unknown")])
def test_a_gpu_s_traffic_and_limit(cpu, limit):
    with scripted_gpu({"memory": 3000e9, "bus": 52e9, "cpu": cpu}) as url:
        done = run("bench", "--url", url, "10:5:1")
    assert done.returncode == 0 and done.stderr == "", done
    _, prefill, decode, limits = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("10:5:1")]
    assert (prefill, decode) == (["prefill", "10.0%", "21.0", "6.0"], ["decode", "75.0%", "90.0", "150.0"])
    assert limits[:3] == ["3600.0", "240.0", limit]


@pytest.mark.parametrize(
    ("event", "words"), [({"error": {"message": "it\nbroke"}}, "it broke"), ({"choices": []}, "4 tokens came back")]
)
def test_a_reply_that_fails_or_falls_short(event, words):
    with scripted_gpu(None, event) as url:
        run("bench", "--url", url, "10:5:1").assert_mistake("10:5:1", words)


def test_default_cases_fit_the_server_that_it_starts(model):
    found = report("--model", model, *QUIET, "--num-tokens", 128, "--max-running-requests", 1, "--rounds", 1)
    assert [case["case"] for case in found["cases"]] == ["64:64:1", "64:64:1"]


def test_it_prints_tables_and_leaves_no_process(model):
    with Process("bench", "--model", model, *QUIET, "--rounds", 1, "8:4:3", "8:1:1") as bench:
        wait_until(lambda: bench.process.poll() is not None, "bench to end")
        assert bench.process.returncode == 0 and not bench.family()
        rows = [line.split() for line in bench.log().splitlines() if line.startswith("8:")]
        assert [row[0] for row in rows] == ["8:4:3", "8:1:1", "8:4:3"]
        assert rows[1][1] == "unknown" and "read / memory bandwidth" in bench.log()


def test_a_signal_stops_it_and_its_server(model):
    with Process("bench", "--model", model, *QUIET, "--rounds", 1_000_000, "8:8:1") as bench:
        wait_until(lambda: bench.children("worker"), "the worker to start")
        assert bench.stop() == 1 and "error: stopped" in bench.log()


def test_by_kernel_accounts_for_every_step(model):
    found = report("--model", model, *QUIET, "--by-kernel", "--max-prefill-length", 16, "48:5:1", "4:3:2", "4:1:1")
    shapes = [
        [step and (step["steps"], step["tokens"]) for step in (c["prefill"], c["decode"])] for c in found["cases"]
    ]
    assert shapes == [[(3, 16), (4, 1)], [(1, 8), (2, 2)], [(1, 4), None]]
    kernels = found["cases"][0]["decode"]["kernels"]
    shares = [kernel["share"] for kernel in kernels]
    assert sum(shares) == pytest.approx(1) and shares == sorted(shares, reverse=True)
    assert len(kernels) > 3 and all(kernel["launches"] >= 1 for kernel in kernels)


@pytest.mark.parametrize("case", ["512", "1:2", "1:2:3:4", "0:1:1", "1:0:1", "1:1:0", "a:b:c", "1:1:9999", "1::1"])
def test_a_malformed_case(case):
    run("bench", case).assert_mistake(case, "such as 512:128:1")


def test_cases_that_do_not_fit(model, guarded):
    run("bench", "--url", guarded.url, "--api-key", KEY, "1:1:1", "250:7:1").assert_mistake("250:7:1", "257", "256")
    profile = ("bench", "--model", model, *QUIET, "--by-kernel", "--num-tokens", 128, "--max-running-requests", 2)
    run(*profile, "4:4:3").assert_mistake("4:4:3", "--max-running-requests")
    run(*profile, "100:4:2").assert_mistake("100:4:2", "--num-tokens")


@pytest.mark.parametrize("flags", [("--model", "x"), ("--by-kernel",), ("--moe-cache-size", 1), ("--device", "cpu")])
def test_flags_that_a_running_server_would_ignore(guarded, flags):
    run("bench", "--url", guarded.url, *flags).assert_mistake(flags[0], "--url")


def test_a_missing_or_wrong_key(guarded):
    run("bench", "--url", guarded.url).assert_mistake("needs an API key", "--api-key")
    run("bench", "--url", guarded.url, "--api-key", "wrong").assert_mistake("refused this API key")


def test_a_server_that_is_absent_or_another_kind():
    url = f"http://127.0.0.1:{free_port()}"
    run("bench", "--url", url).assert_mistake("cannot reach", url)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        run("bench", "--url", f"127.0.0.1:{other.server_port}").assert_mistake("not a Spillway server")


def test_an_unavailable_server(model):
    with serve("--device", "hip:0", model=model, expect="unavailable") as server:
        run("bench", "--url", server.url).assert_mistake("unavailable", "hip:0")
    done = run("bench", "--model", model, "--device", "hip:0")
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: the server is unavailable")
    run("bench", "--model", model / "absent", *QUIET).assert_mistake("no such model")
