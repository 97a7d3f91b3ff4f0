"""The chart's pods, run as local processes with what the API server holds for them."""

import contextlib
import json
import re
import socket
import ssl
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kube
import operations
import tiny
from charts import MONITORED, TO_ZERO, cluster, install
from containers import Release, secret, selects
from harness import free_port, wait_until
from mock_hub import COMMIT, MODEL, Hub, read_folder
from operations import DIRECT, Authority, Metrics

KEY = "a-key-from-a-secret"
LOCAL = {"gpu": "none", "model": "/cache/tiny", "cache": {"existingClaim": "models"}, "args": ["--moe-cpu-threads=1"]}
QUICK = {"gateway": {"replicas": 1, "drainDelay": 0}, "worker": LOCAL}


@pytest.fixture(scope="module")
def claims(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.write(folder / "tiny")
    tiny.write(folder / "deep", layers=4)
    return {"models": folder}


@pytest.fixture(scope="module")
def release(claims, tmp_path_factory):
    """Two schedulers, two models, a pool with no kernel and one with no back end, under the chart's credentials."""
    namespace = cluster().namespace()
    cluster().kubectl("-n", namespace, "create", "secret", "generic", "keys", f"--from-literal=api-key={KEY}")
    pools = {
        "good": {},
        "other": {"servedModelName": "team/other:Q4", "autoscaling": {"enabled": True}},
        "broken": {"args": ["--disable-kernels=*"]},
        "amd": {"gpu": "amd"},
    }
    gateway = QUICK["gateway"] | {"ingress": {"enabled": True, "host": "llm.example.com"}}
    install(namespace, QUICK | MONITORED | {"gateway": gateway, "pools": pools, "apiKey": {"existingSecret": "keys"}})
    with Release(namespace, tmp_path_factory.mktemp("pods"), claims) as release:
        release.start()
        wait_until(lambda: len(workers(release)) == 4, "the workers to load or give up")
        wait_until(lambda: len(call(release, "/v1/models").json().get("data", [])) == 2, "the gateway's two models")
        yield release


def call(release, path, body=None, key=None, host=""):
    (gateway,) = release.named("gateway")
    return gateway.request(
        gateway.port("http"), path, body and json.dumps(body), gateway.api_key if key is None else key, host
    )


def workers(release):
    found = call(release, "/health").json().get("workers", [])
    return {worker["id"]: worker for worker in found if worker["status"] != "loading"}


def complete(release, model="tiny", key=None):
    body = {"model": model, "prompt": "t5 t6 t7", "max_tokens": 8, "ignore_eos": True, "temperature": 0}
    return call(release, "/v1/completions", body, key)


def test_each_pools_model_is_served_behind_the_key(release):
    assert {model["id"] for model in call(release, "/v1/models").json()["data"]} == {"tiny", "team/other:Q4"}
    for model in ("tiny", "team/other:Q4"):
        assert complete(release, model, KEY).json()["usage"]["completion_tokens"] == 8
    assert complete(release, key="").status == 401


def test_the_generated_certificate_is_required_and_names_every_host_that_a_pod_dials(release, tmp_path):
    holder = cluster().get(release.namespace, "lease", "spillway-scheduler")["spec"]["holderIdentity"]
    (leader,) = release.named(holder)
    with (
        grpc.insecure_channel(f"127.0.0.1:{leader.ports[1920]}", DIRECT) as channel,
        pytest.raises(grpc.RpcError, match="asks for a TLS certificate"),
    ):
        next(operations.call(channel, "Scheduler/WatchCluster"))

    files = secret(release.namespace, "spillway-cluster-tls")
    (tmp_path / "own.pem").write_text(files["tls.crt"] + files["tls.key"])
    context = ssl.create_default_context(cadata=files["ca.crt"])
    context.load_cert_chain(tmp_path / "own.pem")

    def greet(host):
        with (
            socket.create_connection(("127.0.0.1", leader.ports[1920])) as plain,
            context.wrap_socket(plain, server_hostname=host) as secure,
        ):
            return secure.recv(1)

    stage = f"spillway-worker-good-0.spillway-metrics.{release.namespace}.svc"
    assert all(greet(host) for host in ("spillway-scheduler", stage, "127.0.0.1", "::1"))
    with pytest.raises(ssl.SSLCertVerificationError):
        greet("another-scheduler")


def test_the_gateway_answers_to_the_names_of_its_service_and_its_ingress(release):
    service = f"spillway-gateway.{release.namespace}"
    hosts = [f"{service}:1919", f"{service}.svc", f"{service}.svc.cluster.local", "llm.example.com", "example.org"]
    assert [call(release, "/v1/models", host=host).status for host in hosts] == [200, 200, 200, 200, 403]


def test_a_worker_that_cannot_serve_is_unready_but_live(release):
    assert all(pod.passes("startup") and pod.passes("liveness") for pod in release.pods)
    stuck = release.named("broken") + release.named("amd")
    wait_until(
        lambda: {pod for pod in release.pods if not pod.passes("readiness")} == {*stuck}, "the others' readiness"
    )
    reasons = [workers(release)[pod.name]["reason"] for pod in stuck]
    assert "kernel" in reasons[0] and "no HIP back end" in reasons[1]


def monitoring(release):
    """The pods and ports that the ServiceMonitor leads to, the labels that they get, the rules, and the panels."""
    monitor = cluster().get(release.namespace, "servicemonitor", "spillway")["spec"]
    services = cluster().get(release.namespace, "services")["items"]
    (service,) = (s for s in services if selects(monitor["selector"]["matchLabels"], s["metadata"]["labels"]))
    (port,) = (
        port["targetPort"] for port in service["spec"]["ports"] if port["name"] == monitor["endpoints"][0]["port"]
    )
    targets = {pod: pod.port(port) for pod in release.pods if selects(service["spec"]["selector"], pod.labels)}
    names = service["metadata"]
    labels = {"job": names["labels"][monitor["jobLabel"]], "namespace": names["namespace"], "service": names["name"]}
    rules = cluster().get(release.namespace, "prometheusrule", "spillway")["spec"]
    dashboard = json.loads(cluster().get(release.namespace, "configmap", "spillway-dashboard")["data"]["spillway.json"])
    return (
        targets,
        labels,
        rules,
        [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])],
    )


def test_every_metric_and_label_value_that_the_rules_and_the_dashboard_name_is_scraped(release):
    targets, labels, rules, panels = monitoring(release)
    assert {*targets} == {*release.pods}
    scrapes = [Metrics(pod.request(port, "/metrics").text) for pod, port in targets.items()]
    series = [(sample.name, sample.labels | labels) for scrape in scrapes for sample in scrape.samples]
    queries = " ".join([rule["expr"] for group in rules["groups"] for rule in group["rules"]] + panels)
    named = re.findall(r"(spillway_\w+)(?:\{(.*?)\})?", queries)
    assert len(named) > 40
    for metric, matchers in named:
        found = [own for name, own in series if name == metric]
        assert found, metric
        for label, values in re.findall(r'(\w+)=~?"([^"$]+)"', matchers):
            assert {*values.split("|")} <= {own.get(label) for own in found}, (metric, label)


@contextlib.contextmanager
def prometheus(release, folder):
    """Scrapes as the ServiceMonitor says. Gives a function that answers a query, and one that finds new pods."""
    _, labels, rules, _ = monitoring(release)
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "pods", "file_sd_configs": [{"files": ["pods.json"]}]}],
    }
    (folder / "rules.json").write_text(json.dumps(rules))
    (folder / "prometheus.json").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def discover():
        targets = [f"127.0.0.1:{pod.ports[port]}" for pod, port in monitoring(release)[0].items()]
        (folder / "pods.json").write_text(json.dumps([{"targets": targets, "labels": labels}]))

    def answers(query):
        query = re.sub(r"\$(\w+)", lambda name: labels.get(name[1], "1m"), query)
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                return json.load(reply)["data"]["result"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, query
            return []

    discover()
    flags = ["--config.file=prometheus.json", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with kube.daemon(folder, "prometheus", *flags):
        yield answers, discover


def test_prometheus_fills_every_panel_and_the_autoscalers_metric(release, tmp_path):
    *_, panels = monitoring(release)
    (metric,) = cluster().get(release.namespace, "hpa", "spillway-worker-other")["spec"]["metrics"]
    scaler = metric["external"]["metric"]
    pool = scaler["selector"]["matchLabels"]["pool"]
    with prometheus(release, tmp_path) as (answers, _):
        for query in [*panels, f'{scaler["name"]}{{pool="{pool}", namespace="{release.namespace}"}}']:
            wait_until(lambda query=query: answers(query), query)
        expected = {"SpillwayWorkerUnavailable"}
        wait_until(lambda: {alert["metric"]["alertname"] for alert in answers("ALERTS")} == expected, "one alert alone")


def test_a_pool_with_no_pod_is_asked_for_by_its_requests(claims, tmp_path):
    """The test takes KEDA's place: it reads the trigger's query, and starts and stops the pod."""
    namespace, pool = cluster().namespace(), "statefulset/spillway-worker-default"
    install(namespace, QUICK | MONITORED | {"scheduler": {"replicas": 1}, "worker": LOCAL | TO_ZERO})
    (trigger,) = cluster().get(namespace, "scaledobject", "spillway-worker-default")["spec"]["triggers"]

    def await_demand(count):
        query = trigger["metadata"]["query"]
        wait_until(lambda: [float(it["value"][1]) for it in answers(query)] == [count], f"a demand of {count}")

    def await_alerts(*names):
        wait_until(lambda: {it["metric"]["alertname"] for it in answers("ALERTS")} == {*names}, f"the alerts {names}")

    with ThreadPoolExecutor() as clients, Release(namespace, tmp_path, claims) as release:
        release.start()
        (gateway,) = release.named("gateway")
        wait_until(lambda: call(release, "/readyz").status == 200, "the model")
        with prometheus(release, tmp_path) as (answers, discover):
            wait_until(lambda: answers('spillway_workers{health="ok"} == 1'), "the worker's scrape")
            release.delete(*release.named("worker"))
            discover()
            wait_until(lambda: answers('sum(spillway_workers{health="ok"}) == 0'), "the scrape without it")
            await_demand(0)
            await_alerts()
            assert gateway.passes("readiness") and call(release, "/readyz").status == 503
            assert call(release, "/v1/models").json()["data"][0]["id"] == "tiny"

            replies = [clients.submit(complete, release) for _ in range(3)]
            await_demand(3)
            await_alerts("SpillwayModelUnavailable")
            release.replace(pool, 0)
            assert [reply.result().json()["usage"]["completion_tokens"] for reply in replies] == [8] * 3
            await_demand(0)

            # New pods know of no model, and so queue nothing. A caller without the key starts no worker.
            release.delete(*release.named("worker"))
            release.delete(gateway)
            release.replace("deployment/spillway-scheduler", 0)
            gateway = release.replace("deployment/spillway-gateway", 0)
            assert complete(release, key="").status == 401
            discover()
            scraped = f'spillway_requests_total{{instance="127.0.0.1:{gateway.ports[9090]}"}}'
            wait_until(lambda: answers(f"rate({scraped}[5m])"), "two scrapes of the new gateway")
            await_demand(0)
            assert gateway.passes("readiness") and complete(release).status == 503
            await_demand(1)
            release.replace(pool, 0)
            wait_until(lambda: complete(release).status == 200, "the model to be back")


def test_a_pinned_pool_serves_its_commit_wherever_the_main_branch_is(claims, tmp_path):
    namespace, files = cluster().namespace(), read_folder(claims["models"] / "tiny")
    with Hub(files) as hub, operations.collector() as collector:
        variables = [f"--from-literal={name}={value}" for name, value in hub.variables(tmp_path).items() if value]
        cluster().kubectl(
            "-n", namespace, "create", "secret", "generic", "hub", *variables, "--from-literal=HF_HUB_OFFLINE=0"
        )
        worker = {"gpu": "none", "model": MODEL, "envFrom": [{"secretRef": {"name": "hub"}}]}
        pools = {"main": {"servedModelName": "main"}, "pinned": {"revision": COMMIT}}
        values = {"scheduler": {"replicas": 1}, "worker": worker, "pools": pools, "otlpEndpoint": collector.url}
        install(namespace, QUICK | values)

        def text(model):
            reply = wait_until(lambda: reply if (reply := complete(release, model)).status == 200 else None, model)
            return reply.json()["choices"][0]["text"]

        with Release(namespace, tmp_path, {}) as release:
            release.start()
            before = text("main")
            assert text(MODEL) == before
            hub.older, hub.commit = {COMMIT: files}, "1" * 40
            hub.files = read_folder(tiny.write(tmp_path / "retrained", seed=1))
            release.delete(*release.named("pinned"))
            # This one has an empty cache.
            release.replace("statefulset/spillway-worker-pinned", 1)
            assert text(MODEL) == before

        # Each pod has sent its spans as it stopped.
        senders = {it["service.instance.id"]: (it["k8s.pod.name"], it["service.name"]) for it in collector.resources}
        assert len(senders) == 5
        assert senders[f"{namespace}.spillway-worker-pinned-1.worker"] == (
            "spillway-worker-pinned-1",
            "spillway-worker",
        )


def test_a_standby_takes_over_with_the_charts_role_under_mutual_tls(claims, tmp_path):
    namespace = cluster().namespace()
    authority = Authority(tmp_path / "authority")
    files = zip(("tls.crt", "tls.key", "ca.crt"), (*authority.issue("roles"), authority.certificate), strict=True)
    cluster().kubectl(
        "-n", namespace, "create", "secret", "generic", "tls", *(f"--from-file={k}={v}" for k, v in files)
    )
    install(namespace, QUICK | {"tls": {"existingSecret": "tls"}, "clusterToken": {"enabled": False}})

    def leader():
        holder = cluster().get(namespace, "lease", "spillway-scheduler")["spec"]["holderIdentity"]
        return next(pod for pod in release.pods if pod.name == holder)

    with Release(namespace, tmp_path, claims) as release:
        release.start()
        wait_until(lambda: all(pod.passes("readiness") for pod in release.pods), "every pod's readiness")
        before, first = complete(release).json()["choices"], leader()
        assert release.delete(first) == 0
        (second,) = release.named("scheduler")

        def taken_over():
            health = call(release, "/health").json()
            return health["status"] == "ok" and health["scheduler"]["pid"] == second.pid

        wait_until(taken_over, "the standby")
        assert leader() is second and complete(release).json()["choices"] == before


@pytest.mark.parametrize("devices", [1, 2])
def test_a_rolling_update_gets_through_a_group_that_spans_pods(claims, tmp_path, devices):
    namespace = cluster().namespace()
    pool = {"replicas": 2, "devices": devices, "pipelineParallelSize": 2 * devices, "model": "/cache/deep"}
    install(namespace, QUICK | {"scheduler": {"replicas": 1}, "pools": {"long": pool}})
    with Release(namespace, tmp_path, claims) as release:
        release.start()
        wait_until(lambda: all(pod.passes("readiness") for pod in release.pods), "every pod's readiness")
        install(namespace, QUICK | {"scheduler": {"replicas": 1}, "pools": {"long": pool | {"servedModelName": "new"}}})
        # As a StatefulSet does: from the last pod down, each when the one before is ready.
        for index, status in ((1, 503), (0, 200)):
            pod = release.replace("statefulset/spillway-worker-long", index)
            wait_until(lambda pod=pod: pod.passes("readiness"), f"pod {index}'s readiness")
            wait_until(lambda it=pod, code=status: it.request(it.port("metrics"), "/readyz").status == code, "/readyz")
        wait_until(lambda: complete(release, "new").status == 200, "the new model")


def test_a_rolling_update_gets_through_a_change_in_the_number_of_stages(claims, tmp_path):
    namespace = cluster().namespace()

    def split(stages):
        pool = {"replicas": 4, "pipelineParallelSize": stages, "model": "/cache/deep"}
        install(namespace, QUICK | {"scheduler": {"replicas": 1}, "pools": {"long": pool}})

    def groups():
        return [(group["status"], len(group["workers"])) for group in call(release, "/health").json()["groups"]]

    split(1)
    with Release(namespace, tmp_path, claims) as release:
        release.start()
        wait_until(lambda: all(pod.passes("readiness") for pod in release.pods), "every pod's readiness")
        for stages in (2, 4, 2):
            split(stages)
            for index in (3, 2, 1, 0):
                pod = release.replace("statefulset/spillway-worker-long", index)
                wait_until(lambda pod=pod: pod.passes("readiness"), f"pod {index}'s readiness with {stages} stages")
            wait_until(lambda n=stages: groups() == [("ok", n)] * (4 // n), f"groups of {stages} alone")
            assert complete(release, "deep").status == 200


def test_a_pod_runs_a_worker_for_each_device_and_a_group_may_span_pods(claims, tmp_path):
    namespace = cluster().namespace()
    pools = {
        "wide": {"devices": 4, "pipelineParallelSize": 2, "layerSplit": [1, 1]},
        "long": {"replicas": 2, "pipelineParallelSize": 2, "servedModelName": "long"},
    }
    install(namespace, QUICK | {"scheduler": {"replicas": 1}, "pools": pools})
    with Release(namespace, tmp_path, claims) as release:
        release.start()
        wait_until(lambda: all(pod.passes("readiness") for pod in release.pods), "every pod's readiness")
        wait_until(lambda: len(call(release, "/v1/models").json().get("data", [])) == 2, "the gateway's two models")
        health = json.loads(call(release, "/health").text.replace("spillway-worker-", ""))
        assert {group["name"]: group["workers"] for group in health["groups"]} == {
            "long-group-0": ["long-0", "long-1"],
            "wide-0-group-0": ["wide-0-0", "wide-0-1"],
            "wide-0-group-1": ["wide-0-2", "wide-0-3"],
        }
        assert complete(release, "long").json()["choices"] == complete(release).json()["choices"]
        assert complete(release, key="").status == 401
        (wide,) = release.named("wide")
        samples = Metrics(wide.request(wide.port("metrics"), "/metrics").text).samples
        assert len({sample.labels["worker"] for sample in samples}) == 4
        assert release.delete(wide) == 0
