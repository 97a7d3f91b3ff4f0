"""A missing device or kernel shows in every kind of health check, and ends no process."""

import json
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness import run, serve, wait_until

REQUESTS = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
}


def grpc_serves(process):
    (port,) = {c.laddr.port for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return HealthStub(channel).Check(HealthCheckRequest(), timeout=60).status == HealthCheckResponse.SERVING


def assert_all_agree(server, serves):
    code = 200 if serves else 503
    assert server.get("/livez").status == 200
    assert [server.get(path).status for path in ("/readyz", "/health")] == [code, code]
    assert [server.post(path, body).status for path, body in REQUESTS.items()] == [code, code]
    assert grpc_serves(*server.children("scheduler")) == serves
    for worker in server.health()["workers"]:
        assert grpc_serves(psutil.Process(worker["pid"])) == (worker["status"] in ("ok", "degraded"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--disable-kernels", "*"), "--disable-kernels"),
        (("--device", "cuda:0"), "nvidia"),
        (("--device", "hip:0"), "hip"),
    ],
    ids=["no-kernels", "no-cuda", "no-hip"],
)
def test_with_nothing_to_run_on_every_process_stays_up_and_says_why(smollm2, flags, cause):
    with serve(*flags, model=smollm2, expect="unavailable", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        family = {process.pid for process in server.family()}
        assert_all_agree(server, serves=False)
        (worker,) = server.health()["workers"]
        reason, remedy = worker["reason"], worker["remedy"]
        assert worker["status"] == "unavailable" and reason and remedy
        assert cause in f"{reason} {remedy}".lower()
        for path, body in REQUESTS.items():
            for stream in (False, True):
                reply = server.post(path, {**body, "stream": stream})
                message = reply.json()["error"]["message"]
                assert reply.status == 503 and reason in message and remedy in message
        wait_until(lambda: f"Not serving: {reason}\nRemedy: {remedy}" in server.log(), "the reason to be printed")
        assert len(family) == 4 and family == {process.pid for process in server.family()}


def test_disabling_one_candidate_degrades_and_the_next_serves(smollm2):
    with serve(model=smollm2, expect="ok") as server:
        assert_all_agree(server, serves=True)
        tuned = [k for k in server.health()["workers"][0]["kernels"] if not k["chosen"].endswith("portable")]
    if not tuned:
        pytest.skip("this CPU runs only the portable kernels")
    name, key = tuned[0]["chosen"], (tuned[0]["op"], tuned[0]["format"])
    with serve("--disable-kernels", name, model=smollm2, expect="degraded") as server:
        assert_all_agree(server, serves=True)
        (worker,) = server.health()["workers"]
        (kernel,) = [kernel for kernel in worker["kernels"] if (kernel["op"], kernel["format"]) == key]
        assert kernel["chosen"] not in (None, name) and name in worker["reason"]
        assert "disable" in {loser["name"]: loser["reason"] for loser in kernel["rejected"]}[name]


def test_one_missing_device_of_two_degrades(smollm2):
    with serve("--device", "hip:0,cpu", model=smollm2, expect="degraded") as server:
        assert [worker["status"] for worker in server.health()["workers"]] == ["unavailable", "ok"]
        assert_all_agree(server, serves=True)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_auto_takes_the_cpu_when_there_is_no_gpu(smollm2):
    with serve("--device", "auto", model=smollm2, expect="ok") as server:
        assert server.health()["workers"][0]["device"] == "cpu"


def test_parity_reports_as_text_and_as_json():
    flags = ("parity", "--device", "cpu", "--filter", "cpu.embed.*")
    plain, structured = run(*flags), run(*flags, "--json")
    assert (plain.returncode, structured.returncode) == (0, 0), plain.stdout + plain.stderr
    checks = json.loads(structured.stdout)["checks"]
    assert checks and all(check["name"].startswith("cpu.embed.") and not check["failure"] for check in checks)
    assert f"{len(checks)} of {len(checks)} checks passed" in plain.stdout
