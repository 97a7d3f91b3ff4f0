"""Metrics, traces and JSON logs, read by promtool, prometheus_client and an OTLP receiver."""

import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import programs
import scripted
from harness import ROOT, run, wait_until
from operations import Authority, Metrics, Role, collector

MODEL = 'a "model\\", x="} 1'
LABEL = "a _model__, x=_} 1"
TRACE, CLIENT_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = "zebra-marmalade"
NAMES = re.findall(r"^\| `spillway_(\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)


def start(model, *flags, devices="cpu", env=None):
    return Role(
        "serve",
        "--model",
        model,
        "--device",
        devices,
        "--num-tokens",
        1024,
        "--max-running-requests",
        1,
        *flags,
        env=env,
    )


def body(max_tokens, prompt="Hello"):
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}


def complete(server, request, headers=None):
    reply = server.post("/v1/completions", request, headers)
    assert reply.status == 200, reply.text
    return reply


@pytest.fixture(scope="module")
def server(smollm2):
    with start(smollm2, "--api-key", "key", "--served-model-name", MODEL, devices="cpu,cpu") as server:
        assert server.wait_loaded()["status"] == "ok"
        server.at_start = server.metrics()
        yield server


def moves(server, name, before, by=None, **labels):
    """Waits for a metric to rise, as a role may record it after the client has its reply."""
    rise = wait_until(lambda: server.metrics()(name, **labels) - before(name, **labels), f"{name}{labels} to move", 30)
    assert rise == by if by else rise > 0, name


def test_one_scrape_holds_every_role_from_the_start(server):
    metrics = server.at_start
    assert len(NAMES) >= 27 and {sample.name for sample in metrics.samples} >= {
        f"spillway_{name}_count" if name.endswith("seconds") else f"spillway_{name}" for name in NAMES
    }
    assert {metrics(name) for name in NAMES if name.endswith("_total")} == {0}
    assert metrics("requests_total", model=LABEL, outcome="failed") == 0
    assert (metrics("leader"), metrics("workers", model=LABEL, health="ok"), metrics("workers")) == (1, 2, 2)
    for worker in ("worker-0", "worker-1"):
        assert metrics("worker_health", worker=worker, health="ok") == metrics("worker_health", worker=worker) == 1
        assert metrics("kv_pages", worker=worker, state="free") == 16


def test_the_key_guards_metrics_on_the_api_port_only(server):
    assert server.get("/metrics", {"Authorization": None}).status == 401
    assert Metrics(server.get("/metrics").text)("leader") == 1
    assert [server.probe(path).status for path in ("/livez", "/readyz", "/v1/models")] == [200, 200, 404]


def test_the_childrens_token_is_made_up_and_on_no_command_line(server):
    (token,) = {child.environ()["SPILLWAY_CLUSTER_TOKEN"] for child in server.family() if child.pid != server.pid}
    assert len(token) == 64 and token not in server.log() + str([child.cmdline() for child in server.family()])


def test_requests_move_the_metrics_of_every_role(server):
    before = server.metrics()
    for _ in range(2):
        complete(server, body(5, list(range(100, 170))))
    assert server.post("/v1/completions", {**body(1), "model": f'{SECRET}"\n'}).status == 404
    for name, by in [("prompt_tokens_total", 140), ("generated_tokens_total", 10), ("cached_prompt_tokens_total", 64)]:
        moves(server, name, before, by)
    moves(server, "requests_total", before, 2, model=LABEL, outcome="ok")
    moves(server, "requests_total", before, 1, outcome="invalid")
    for name in ("time_to_first_token", "time_between_tokens", "queue_wait"):
        moves(server, f"{name}_seconds_sum", before)
    for name in ("prefix_queried_tokens_total", "prefix_hit_tokens_total"):
        moves(server, name, before)
    for phase in ("prefill", "decode"):
        moves(server, "steps_total", before, phase=phase)
    moves(server, "kv_pages", before, state="cached")
    complete(server, {**body(12, "one two three four " * 6), "temperature": 0})
    for name in ("drafted_tokens_total", "accepted_drafts_total"):
        moves(server, name, before, source="lookup")

    text = server.metrics().text
    checked = subprocess.run(
        [programs.find("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert checked.returncode == 0 and SECRET not in text, checked.stderr


def test_load_and_a_lost_worker_move_the_rest(server):
    before = server.metrics()
    streams = [server.stream("/v1/completions", body(1000)) for _ in range(2)]
    assert all(next(stream) for stream in streams)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(complete, server, body(1))
        gauges = {"active_requests": 3, "running_requests": 2, "queued_requests": 1}
        wait_until(lambda: {name: server.metrics()(name) for name in gauges} == gauges, "the gauges to rise", 30)
        moves(server, "kv_pages", before, state="running")
        server.children("worker")[0].kill()
        moves(server, "migrations_total", before, 1, cause="lost")
        for stream in streams:
            stream.close()
        queued.result()
    moves(server, "requests_total", before, 2, outcome="cancelled")
    wait_until(lambda: not any(map(server.metrics(), gauges)), "the gauges to fall", 30)


def test_a_preemption_is_counted():
    with scripted.Cluster() as cluster:
        scheduler = cluster.enter_context(Role("scheduler"))
        cluster.address = scheduler.address
        cluster.server = cluster.add_gateway()
        scripts = [scripted.Script(failure="", failure_reason=scripted.pb.FINISH_REASON_PREEMPTED), scripted.Script()]
        cluster.add_worker().script = lambda _: scripts.pop(0)
        complete(cluster.server, body(20))
        assert (scheduler.metrics()("preemptions_total"), scheduler.metrics()("migrations_total")) == (1, 0)


def test_one_trace_and_one_request_id_run_through_the_roles_and_no_text(smollm2, tmp_path):
    authority = Authority(tmp_path / "collector")
    certificate, key = authority.issue("collector")
    # Only the flush at exit can send the spans.
    env = {"OTEL_BSP_SCHEDULE_DELAY": "3600000", "SSL_CERT_FILE": str(authority.certificate)}
    with (
        collector(grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])) as receiver,
        start(smollm2, "--log-level", "trace", env={**env, "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}) as server,
    ):
        server.wait_loaded()
        reply = complete(server, body(3, SECRET), {"traceparent": f"00-{TRACE}-{CLIENT_SPAN}-01"})
        complete(server, body(1), {"traceparent": f"00-{'1' * 32}-{CLIENT_SPAN}-00"})
        complete(server, body(1), {"traceparent": "00-nonsense"})
        for messages in ([{"role": "user", "content": SECRET * 200}], [{"role": SECRET, "content": SECRET}]):
            assert server.post("/v1/chat/completions", {"messages": messages}).status == 400
        assert server.stop() == 0
        lines, log = server.lines(TRACE), server.log()

    spans = {service: span for service, span in receiver.spans if span.trace_id.hex() == TRACE}
    parent, request_id = CLIENT_SPAN, reply.headers["x-request-id"]
    for role in ("gateway", "scheduler", "worker"):
        span = spans.pop(f"spillway-{role}")
        assert (span.name, span.parent_span_id.hex()) == (role, parent)
        attributes = {pair.key: pair.value for pair in span.attributes}
        assert (attributes["request_id"].string_value, attributes["generated_tokens"].int_value) == (request_id, 3)
        assert {line["request_id"] for line in lines if line["role"] == role} == {request_id}
        parent = span.span_id.hex()
    whole = [span.trace_id.hex() for service, span in receiver.spans if service == "spillway-worker"]
    assert len(whole) == 2 and "1" * 32 not in whole
    assert SECRET not in log + str(receiver.spans)


@pytest.mark.parametrize(
    ("secure", "insecure", "arrive"),
    [
        (True, {}, True),
        (False, {}, False),
        (False, {"INSECURE": "TRUE", "TRACES_INSECURE": ""}, True),
        (True, {"INSECURE": "true", "TRACES_INSECURE": "false"}, True),
    ],
)
def test_an_address_with_no_scheme_means_tls_unless_it_is_called_insecure(tmp_path, secure, insecure, arrive):
    authority = Authority(tmp_path / "collector")
    (certificate, key), own = authority.issue("collector"), authority.issue("gateway")
    pairs, trusted = [(key.read_bytes(), certificate.read_bytes())], authority.certificate.read_bytes()
    with collector(
        grpc.ssl_server_credentials(pairs, trusted, require_client_auth=True) if secure else None
    ) as receiver:
        settings = insecure | {"ENDPOINT": receiver.url.partition("://")[2], "CERTIFICATE": authority.certificate}
        settings |= {"CLIENT_CERTIFICATE": own[0], "CLIENT_KEY": own[1]}
        env = {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in settings.items()}
        with scripted.cluster(env=env | {"OTEL_BSP_SCHEDULE_DELAY": "10"}) as cluster:
            complete(cluster.server, body(1))
            wait_until(lambda: traces(receiver) or "spans are dropped" in cluster.server.log(), "an export")
        assert bool(receiver.spans) == arrive


@pytest.mark.parametrize(("named", "service"), [("", "from-attributes"), ("named", "named")])
def test_variables_name_the_service_and_each_process_has_an_id_of_its_own(named, service):
    env = {"OTEL_SERVICE_NAME": named, "OTEL_RESOURCE_ATTRIBUTES": "service.name=from-attributes"}
    with collector() as receiver:
        env |= {"SPILLWAY_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "10"}
        with scripted.cluster(env=env) as first, scripted.cluster(env=env) as second:
            complete(first.server, body(1))
            complete(second.server, body(1))
            wait_until(lambda: len({span.trace_id for _, span in receiver.spans}) >= 2, "both exports")
    assert {resource["service.name"] for resource in receiver.resources} == {service}
    assert len({resource["service.instance.id"] for resource in receiver.resources}) >= 2


def test_a_collector_that_stalls_costs_only_spans():
    env = {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_BSP_MAX_QUEUE_SIZE": "2"}
    with collector() as receiver, scripted.cluster(env={**env, "SPILLWAY_OTLP_ENDPOINT": receiver.url}) as cluster:
        server = cluster.server
        receiver.flowing.clear()
        for _ in range(20):
            complete(server, body(1))
        wait_until(lambda: receiver.calls, "an export")
        assert not receiver.spans
        receiver.flowing.set()
        marked = {"traceparent": f"00-{TRACE}-{CLIENT_SPAN}-01"}
        wait_until(lambda: complete(server, body(1), marked) and TRACE in traces(receiver), "spans to flow again")
        assert 1 < len(traces(receiver)) < 20

        receiver.flowing.clear()
        complete(server, body(1))
        assert server.stop() == 0


def traces(receiver):
    return {span.trace_id.hex() for service, span in receiver.spans if service == "spillway-gateway"}


def test_an_absent_collector_gets_one_warning():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{deaf.getsockname()[1]}"
        flags = ["--scheduler", nobody, "--otlp-endpoint", nobody]
        with Role("gateway", *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "10"}) as gateway:
            assert gateway.probe("/readyz").status == 503
            for _ in range(2):
                assert gateway.post("/v1/completions", body(1)).status == 503
                wait_until(lambda: gateway.lines("spans are dropped"), "the warning", 60)
            assert gateway.stop() == 0 and len(gateway.lines("spans are dropped")) == 1


def test_mistakes_are_named_at_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for command in ("serve", "scheduler"):
            run(command, "--port", 0, "--metrics-port", taken.getsockname()[1]).assert_mistake("--metrics-port")
    run("scheduler", "--otlp-endpoint", "ftp://127.0.0.1").assert_mistake("--otlp-endpoint", "4317")
    run("scheduler", env={"OTEL_EXPORTER_OTLP_ENDPOINT": "a b"}).assert_mistake("OTEL_EXPORTER_OTLP_ENDPOINT")
    run("scheduler", "--log-format", "xml").assert_mistake("text or json")
