"""Only callers with the cluster's token or certificate reach the scheduler, and the others are told why."""

import contextlib
import shutil
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness import run, wait_until
from operations import DIRECT, Authority, Role, call

TOKEN = "the-right-token-0123456789"
WITH_TOKEN = {"SPILLWAY_CLUSTER_TOKEN": TOKEN}
METHODS = [
    "Scheduler/Generate",
    "Scheduler/WatchCluster",
    "Scheduler/GetModelCard",
    "WorkerLink/Attach",
    "Metrics/Scrape",
]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "theirs")


@pytest.fixture(scope="module")
def schedulers(ours):
    with (
        Role("scheduler", env=WITH_TOKEN) as token,
        Role("scheduler", *ours.flags("one")) as tls,
        Role("scheduler", *ours.flags("two"), "--log-level", "trace", env=WITH_TOKEN) as both,
    ):
        found = {"token": token, "tls": tls, "both": both}
        for scheduler in found.values():
            scheduler.wait_readiness("ok")
        yield found


def tls_channel(address, trust, identity=()):
    pair = [path.read_bytes() for path in reversed(identity)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(trust.certificate.read_bytes(), *pair), DIRECT)


def code(channel, method):
    with pytest.raises(grpc.RpcError) as failure:
        next(call(channel, method))
    return failure.value.code()


def health(address):
    with grpc.insecure_channel(address, DIRECT) as channel:
        return HealthStub(channel).Check(HealthCheckRequest(), timeout=60).status


def test_a_cluster_with_a_token_and_tls_serves_and_shows_the_token_nowhere(schedulers, ours, smollm2):
    flags = ["--scheduler", schedulers["both"].address, "--log-level", "trace", *ours.flags("client")]
    with (
        Role("gateway", *flags, env=WITH_TOKEN) as gateway,
        Role("worker", *flags, "--model", smollm2, "--device", "cpu", env=WITH_TOKEN) as worker,
    ):
        assert gateway.wait_readiness("ok").status == worker.wait_readiness("ok").status == 200
        reply = gateway.post("/v1/completions", {"prompt": "1, 2, 3, 4,", "max_tokens": 3, "temperature": 0})
        assert reply.json()["choices"][0]["text"] == " 5,"
        assert health(schedulers["both"].address) == health(worker.address) == HealthCheckResponse.SERVING
        with grpc.insecure_channel(worker.address, DIRECT) as channel:
            assert code(channel, "Metrics/Scrape") == grpc.StatusCode.UNAUTHENTICATED
        assert TOKEN not in gateway.log() + worker.log() + schedulers["both"].log() + gateway.get("/health").text


def test_a_client_without_the_credentials_can_call_nothing_but_health(schedulers, ours, theirs):
    for scheduler in schedulers.values():
        assert health(scheduler.address) in (HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING)
        with grpc.insecure_channel(scheduler.address, DIRECT) as channel:
            assert {code(channel, method) for method in METHODS} == {grpc.StatusCode.UNAUTHENTICATED}
        assert scheduler.lines("turned away a caller at 127.0.0.1")
    for identity in [(), theirs.issue("stranger")]:
        with tls_channel(schedulers["tls"].address, ours, identity) as channel:
            assert {code(channel, method) for method in METHODS} == {grpc.StatusCode.UNAVAILABLE}
    with tls_channel(schedulers["tls"].address, ours, ours.issue("friend")) as channel:
        assert next(call(channel, "Scheduler/WatchCluster"))
    with tls_channel(schedulers["both"].address, ours, ours.issue("friend")) as channel:
        assert {code(channel, method) for method in METHODS} == {grpc.StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize(
    ("scheduler", "shown", "reason", "remedy"),
    [
        ("token", "nothing", "asks for a cluster token", "SPILLWAY_CLUSTER_TOKEN"),
        ("token", "wrong token", "token is not the scheduler's", "SPILLWAY_CLUSTER_TOKEN"),
        ("token", "certificate", "does not speak TLS", "--tls-cert"),
        ("both", "token", "asks for a TLS certificate", "--tls-cert"),
        ("tls", "foreign certificate", "refuses this role's certificate", "--tls-ca"),
        ("tls", "foreign authority", "scheduler's certificate is not trusted", "--tls-ca"),
    ],
)
def test_a_refused_role_says_why(schedulers, ours, theirs, tmp_path, scheduler, shown, reason, remedy):
    credentials = {
        "nothing": lambda: [],
        "token": lambda: ["--cluster-token", TOKEN],
        "wrong token": lambda: ["--cluster-token", TOKEN.upper()],
        "certificate": lambda: ours.flags("refused"),
        "foreign certificate": lambda: theirs.flags("refused", trust=ours),
        "foreign authority": lambda: ours.flags("refused", trust=theirs),
    }
    flags = ["--scheduler", schedulers[scheduler].address, *credentials[shown]()]
    # A worker registers before it reads its model, so it needs none.
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    with (
        Role("gateway", *flags) as gateway,
        Role("worker", *flags, "--model", tmp_path, "--device", "cpu", "--worker-id", "stranger") as worker,
    ):
        told = gateway.wait_for_health(lambda health: health["status"] == "unavailable", "the refusal")
        for state in (told, worker.wait_readiness(reason).json()):
            assert state["status"] == "unavailable" and reason in state["reason"] and remedy in state["remedy"]
        for role in (gateway, worker):
            (line,) = wait_until(lambda role=role: role.lines(reason), "the log line")
            assert line["level"] == "ERROR" and remedy in line["message"]
        assert "stranger" not in schedulers[scheduler].log()


def test_files_with_a_bom_and_crlf_are_read(ours):
    flags = ours.flags("windows")
    flags[-1] = shutil.copyfile(flags[-1], ours.folder / "windows-ca.crt")
    for path in map(Path, flags[1::2]):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    with Role("scheduler", *flags) as scheduler:
        scheduler.wait_readiness("ok")
        with tls_channel(scheduler.address, ours, ours.issue("friend")) as channel:
            assert next(call(channel, "Scheduler/WatchCluster"))


def test_renewed_files_are_used_without_a_restart(ours, theirs, tmp_path):
    def mount(name, authority):
        flags = authority.flags(name)
        return [shutil.copy(item, tmp_path / f"{name}{i}") if i % 2 else item for i, item in enumerate(flags)]

    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler", *mount("scheduler", ours)))
        gateway = stack.enter_context(Role("gateway", "--scheduler", scheduler.address, *mount("gateway", theirs)))
        gateway.wait_for_health(lambda health: "not trusted" in health["reason"], "the refusal")
        mount("gateway", ours)
        gateway.wait_for_health(lambda health: health["scheduler"]["pid"], "the renewed gateway to connect")

        def answers(authority):
            with tls_channel(scheduler.address, authority, authority.issue("probe")) as channel:
                return next(call(channel, "Scheduler/WatchCluster"))

        shutil.copy(theirs.issue("half")[0], tmp_path / "scheduler1")
        assert answers(ours) and scheduler.lines("stay in use")
        mount("scheduler", theirs)
        assert answers(theirs)


def test_off_loopback_no_role_starts_without_credentials(schedulers):
    remedy = ("SPILLWAY_CLUSTER_TOKEN", "--tls-cert")
    run("scheduler", "--host", "0.0.0.0", "--port", 0).assert_mistake("could register as a worker", *remedy)
    for role in ("gateway", "worker"):
        far = f"0.0.0.0:{schedulers['token'].port}"
        run(role, "--port", 0, "--scheduler", far).assert_mistake(far, "not on loopback", *remedy)
    with Role("scheduler", "--host", "0.0.0.0", env=WITH_TOKEN) as scheduler:
        assert scheduler.wait_readiness("ok").status == 200


@pytest.mark.parametrize("command", ["serve", "scheduler"])
def test_bad_credentials_are_named_at_the_start(ours, tmp_path, command):
    (certificate, key), other_key = ours.issue("good"), ours.issue("other")[1]

    def start(certificate, key, authority):
        return run(command, "--port", 0, "--tls-cert", certificate, "--tls-key", key, "--tls-ca", authority)

    start(tmp_path / "absent", key, ours.certificate).assert_mistake("--tls-cert", "absent", "No such file")
    start(certificate, certificate, ours.certificate).assert_mistake("--tls-key", "no unencrypted private key")
    start(certificate, other_key, ours.certificate).assert_mistake("--tls-cert", "for the key in --tls-key")
    start(certificate, key, key).assert_mistake("--tls-ca", "no certificate")
    run(command, "--tls-cert", certificate).assert_mistake("--tls-key", "--tls-ca")
    short = run(command, "--port", 0, "--cluster-token", "hunter2")
    short.assert_mistake("--cluster-token", "16")
    assert "hunter2" not in short.stderr
