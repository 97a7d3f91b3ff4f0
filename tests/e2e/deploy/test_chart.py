"""The Helm chart, as a real API server judges it."""

import json
import re
import shlex

import pytest
import yaml

from charts import MONITORED, TO_ZERO, cluster, install, render
from containers import CHART, selects

INGRESS = {"enabled": True, "host": "llm.example.com", "tlsSecret": "site", "className": "nginx"}
OFF = {"enabled": False}
SCALED = {"autoscaling": {"enabled": True}}
CPU_METRIC = {
    "type": "Resource",
    "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}},
}
EVERYTHING = MONITORED | {
    "host": "::",
    "image": {"repository": "team/spillway", "version": "1.2", "pullSecrets": [{"name": "pull"}]},
    "otlpEndpoint": "http://collector:4317",
    "tls": {"existingSecret": "tls"},
    "apiKey": {"existingSecret": "123", "key": "true"},
    "hubToken": {"existingSecret": "hub"},
    "gateway": SCALED | {"ingress": INGRESS, "service": {"port": 80, "annotations": {"a/b": "1"}}, "drainDelay": 0},
    "scheduler": {
        "priorityClassName": "high",
        "podLabels": {"team": "ml"},
        "disruptionBudget": {"maxUnavailable": "50%"},
    },
    "worker": {"nodeSelector": {"zone": "a"}, "args": ["--vram-limit", "16GiB"], "cache": {"storageClassName": "fast"}},
    "pools": {
        "large": SCALED
        | {"model": "Qwen/Qwen3-30B-A3B-FP8", "runtimeClassName": "nvidia", "tolerations": [{"key": "a"}]},
        "slice": {"gpuResource": "nvidia.com/mig-3g.40gb", "replicas": 0, "cache": {"persistent": False}},
        "7900": {"gpu": "amd", "supplementalGroups": [110], "cache": {"existingClaim": "models"}},
        "cpu": {"gpu": "none", "model": "/cache/my: #model", "servedModelName": 'a"b', "args": []}
        | {"autoscaling": {"enabled": True, "metrics": [CPU_METRIC]}, "disruptionBudget": {"enabled": False}},
    },
    "networkPolicy": {"gatewayFrom": [{"namespaceSelector": {"matchLabels": {"team": "apps"}}}]},
}
GROUPS = {
    "pools": {
        "wide": SCALED | {"devices": 4, "pipelineParallelSize": 2, "layerSplit": [30, 10]},
        "long": {"devices": 2, "pipelineParallelSize": 4, "replicas": 4},
    }
}
COMMIT, DIGEST = "1234567" + "a" * 33, "sha256:" + "b" * 64
HELPER = {
    "image": "helper:1",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "runAsUser": 1000670000},
}
ADDED = {
    "envFrom": [{"configMapRef": {"name": "settings"}}],
    "initContainers": [HELPER | {"name": "before"}],
    "extraContainers": [HELPER | {"name": "beside", "args": ["a: {{ b }} # c\nd"]}],
}
EXTENDED = MONITORED | {
    "commonLabels": {"team": "true", "app.kubernetes.io/name": "other"},
    "serviceAccount": {"create": True, "annotations": {"cloud/role": "123"}},
    "gateway": ADDED | SCALED | {"ingress": INGRESS, "image": {"digest": DIGEST}},
    "scheduler": ADDED | {"serviceAccountName": "elector"},
    "worker": ADDED | {"revision": COMMIT, "image": {"digest": DIGEST}},
    "pools": {
        "pinned": TO_ZERO,
        "canary": {"image": {"repository": "team/patched", "tag": "1.10"}, "serviceAccountName": "7", "revision": ""},
        "cpu": {"gpu": "none", "image": {}},
    },
}
BARE = {"networkPolicy": {"enabled": False}, "clusterToken": {"enabled": False}, "tls": {"existingSecret": "tls"}}


def of_kind(objects, *kinds):
    return {item["metadata"]["name"].removeprefix("spillway-"): item for item in objects if item["kind"] in kinds}


def templates(objects):
    return {name: item["spec"]["template"] for name, item in of_kind(objects, "Deployment", "StatefulSet").items()}


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.fixture(scope="module")
def restricted():
    namespace = cluster().namespace()
    cluster().kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    return namespace


def submit(objects):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return cluster().run("kubectl", "create", *flags, "-f", "-", stdin=yaml.safe_dump_all(objects))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("spillway", {}),
        ("1.5", BARE),
        ("a" * 53, EVERYTHING | {"worker": {}, "pools": {"b" * 16: {}}}),
        ("x", EVERYTHING),
        ("x", MONITORED | GROUPS),
        ("x", EXTENDED),
    ],
    ids=["defaults", "bare", "longest names", "everything", "groups", "extended"],
)
def test_the_api_server_accepts_it_under_restricted_pod_security(restricted, name, values):
    objects = render(values, name, restricted)
    done = submit(objects)
    assert done.returncode == 0, done.stderr
    # A pod's revision label is its StatefulSet's name and 11 characters more.
    assert all(len(item["metadata"]["name"]) <= 52 for item in objects if item["kind"] == "StatefulSet")


def test_a_pod_that_is_not_restricted_would_be_noticed(restricted):
    done = submit(render({"securityContext": {"allowPrivilegeEscalation": True}}, namespace=restricted))
    assert done.returncode != 0 and "restricted" in done.stderr


def test_it_passes_helms_lint():
    assert "0 chart(s) failed" in cluster().helm("lint", "--strict", CHART)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"worker": {"gpu": "intel"}}, "/worker/gpu"),
        ({"worker": {"model": "granite"}}, "/worker/model"),
        ({"pools": {"a": {"replica": 2}}}, "replica"),
        ({"pools": {"Big_One": {}}}, "Big_One"),
        ({"gateway": {"drainTimeout": "5m"}}, "/gateway/drainTimeout"),
        ({"gateways": {}}, "gateways"),
        ({"image": {"repository": None}}, "missing property 'repository'"),
        ({"tls": None}, "missing property 'tls'"),
        ({"clusterToken": OFF, "tls": OFF}, "set clusterToken.enabled or tls.enabled"),
        ({"tls": OFF | {"existingSecret": "tls"}}, "tls.enabled is false"),
        ({"apiKey": OFF | {"existingSecret": "keys"}}, "apiKey.enabled is false"),
        ({"gateway": {"ingress": INGRESS}, "apiKey": OFF}, "set apiKey.existingSecret"),
        ({"gateway": {"ingress": INGRESS, "service": {"allowAnonymous": True}}}, "gateway.ingress.allowAnonymous"),
        ({"gateway": {"defaultModel": "granite"}}, "the pools serve ibm-granite/"),
        ({"worker": {"args": ["--model=a/b"]}}, "a second --model"),
        ({"worker": {"args": ["--model-path", "a/b"]}}, "a second --model"),
        ({"worker": {"env": [{"name": "SPILLWAY_MODEL", "value": "a/b"}]}}, "since the pod is given --model:"),
        ({"gateway": {"env": [{"name": "SPILLWAY_LOG_LEVEL", "value": "warn"}]}}, "is given --log-level"),
        ({"gateway": {"ingress": {"enabled": True, "allowAnonymous": True}}}, "gateway.ingress.host"),
        ({"worker": SCALED}, "monitoring.rules"),
        ({"gateway": {"service": {"type": "LoadBalancer"}}, "apiKey": OFF}, "set apiKey.existingSecret"),
        ({"gateway": {"service": {"type": "NodePort"}}, "apiKey": OFF}, "gateway.service.allowAnonymous"),
        ({"image": {"repository": "team/spillway:1.2"}}, "set image.version"),
        ({"image": {"repository": "team/spillway@sha256:00"}}, "set image.version"),
        ({"worker": {"image": {"repository": "team/spillway:1.2"}}}, "the worker's image.tag"),
        ({"worker": {"image": {"digest": "b" * 64}}}, "/worker/image/digest"),
        ({"worker": {"image": {"tag": "1-cuda"}}, "pools": {"a": {"gpu": "none"}}}, "give it an image"),
        ({"worker": {"revision": "main"}}, "/worker/revision"),
        ({"worker": {"revision": COMMIT, "model": "/cache/model"}}, "only a hub id"),
        ({"worker": {"revision": COMMIT}, "pools": {"a": {"model": "a/b"}}}, "give it a revision"),
        ({"worker": {"revision": COMMIT, "env": [{"name": "HF_HUB_CACHE", "value": "/a"}]}}, "remove HF_HUB_CACHE"),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "set serviceAccount.create"),
        ({"worker": {"gpuResource": "nvidia.com/mig-1g.10gb", "devices": 2}}, "set devices to 1"),
        ({"gateway": {"autoscaling": {"minReplicas": 0}}}, "/gateway/autoscaling/minReplicas"),
        (MONITORED | {"worker": {"autoscaling": {"enabled": True, "minReplicas": 0}}}, "takes KEDA"),
        ({"worker": TO_ZERO}, "enable monitoring.serviceMonitor"),
        (MONITORED | {"pools": {"a": TO_ZERO, "b": {"model": "a/b"}}}, "a release of its own"),
        ({"worker": {"devices": 3, "pipelineParallelSize": 2}}, "a multiple of the other"),
        ({"worker": {"pipelineParallelSize": 2}}, "replicas must be a multiple"),
        ({"worker": SCALED | {"pipelineParallelSize": 2, "replicas": 2}}, "would leave incomplete"),
        ({"worker": {"devices": 2, "layerSplit": [1, 1]}}, "for its layerSplit"),
        ({"worker": {"args": ["--num-tokens 2048"]}}, "write --flag=value"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "a worker uses one GPU"),
        ({"pools": {"a": {"gpu": "amd", "resources": {"requests": {"amd.com/gpu": "2"}}}}}, "a worker uses one GPU"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, words):
    done = cluster().run("helm", "template", CHART, "-f", "-", stdin=json.dumps(values))
    assert done.returncode != 0 and words in done.stderr, done.stderr


@pytest.mark.parametrize(
    "values",
    [
        {"gateway": {"service": {"type": "LoadBalancer"}}, "apiKey": {"existingSecret": "keys"}},
        {
            "gateway": {"service": {"type": "NodePort", "allowAnonymous": True}},
            "image": {"repository": "localhost:5000/spillway"},
            "worker": {"args": ["--a=b c", "--d", "e f"], "resources": {"limits": {"nvidia.com/gpu": 1}}},
        },
    ],
)
def test_what_only_resembles_a_mistake_is_rendered(values):
    assert of_kind(render(values), "Service")["gateway"]["spec"]["type"] == values["gateway"]["service"]["type"]


@pytest.mark.parametrize(
    ("values", "generated", "key", "flags"),
    [
        ({}, "token api-key cluster-tls", "spillway-api-key", "--tls-cert"),
        # As `helm upgrade --reuse-values` leaves them, from a release that had neither.
        (
            {"apiKey": {"enabled": None}, "tls": {"enabled": None}},
            "token api-key cluster-tls",
            "spillway-api-key",
            "--tls-cert",
        ),
        ({"apiKey": OFF, "tls": OFF}, "token", None, "--allow-anonymous"),
        ({name: {"existingSecret": "mine"} for name in ("apiKey", "tls", "clusterToken")}, "", "mine", "--tls-cert"),
        ({"gateway": {"ingress": INGRESS | {"allowAnonymous": True}}, "tls": OFF}, "token", None, "--allow-anonymous"),
        ({"gateway": {"args": ["--api-key=k"]}, "tls": OFF}, "token", None, ""),
        (
            {"gateway": {"sharePrefixCache": True, "defaultModel": "a/b"}, "pools": {"a": {}, "b": {"model": "a/b"}}},
            "token api-key cluster-tls",
            "spillway-api-key",
            "--tls-cert --share-prefix-cache --default-model",
        ),
    ],
)
def test_a_release_has_a_key_and_tls_unless_they_are_turned_off(values, generated, key, flags):
    objects = render(values)
    assert [*of_kind(objects, "Secret")] == generated.split()
    containers = {name: pod["spec"]["containers"][0] for name, pod in templates(objects).items()}
    given = {name: [arg.partition("=")[0] for arg in container["args"]] for name, container in containers.items()}
    watched = {"--tls-cert", "--allow-anonymous", "--share-prefix-cache", "--default-model"}
    assert [flag for flag in given["gateway"] if flag in watched] == flags.split()
    assert {"--tls-cert" in own for own in given.values()} == {"--tls-cert" in flags}
    sources = {variable["name"]: variable["valueFrom"].get("secretKeyRef") for variable in containers["gateway"]["env"]}
    assert sources.get("SPILLWAY_API_KEY") == (key and {"name": key, "key": "api-key"})


def test_an_upgrade_keeps_the_count_of_what_is_autoscaled():
    namespace = cluster().namespace()

    def counts():
        workloads = of_kind(cluster().get(namespace, "deployments,statefulsets")["items"], "Deployment", "StatefulSet")
        return [workloads[name]["spec"]["replicas"] for name in ("gateway", "worker-default")]

    install(namespace, {"worker": {"replicas": 3}})
    scaled = MONITORED | {"gateway": SCALED, "worker": SCALED}
    install(namespace, scaled)
    assert counts() == [2, 3]
    cluster().kubectl("scale", "deployment/spillway-gateway", "--replicas=5", "-n", namespace)
    install(namespace, scaled)
    assert counts() == [5, 3]
    cluster().kubectl("scale", "statefulset/spillway-worker-default", "--replicas=0", "-n", namespace)
    install(namespace, scaled | {"worker": TO_ZERO})
    assert counts() == [5, 0]
    # A HorizontalPodAutoscaler leaves a workload with no pod alone.
    install(namespace, scaled)
    assert counts() == [5, 1]


def test_a_running_release_takes_labels_accounts_containers_and_images():
    namespace = cluster().namespace()
    install(namespace, {"pools": {"pinned": {}}})
    install(namespace, EXTENDED)
    objects = list(yaml.safe_load_all(cluster().helm("get", "manifest", "spillway", "-n", namespace)))
    pods = templates(cluster().get(namespace, "deployments,statefulsets")["items"])
    for item in [*filter(None, objects), *pods.values()]:
        assert selects({"team": "true", "app.kubernetes.io/name": "spillway"}, item["metadata"]["labels"]), item

    def summary(spec):
        own, beside = spec["containers"]
        assert own["envFrom"] == ADDED["envFrom"] and ADDED["extraContainers"][0].items() <= beside.items()
        first = " ".join(container["name"] for container in spec["initContainers"])
        return spec["serviceAccountName"], spec["automountServiceAccountToken"], first, own["image"]

    assert {name: summary(pod["spec"]) for name, pod in pods.items()} == {
        "gateway": ("spillway", False, "before", f"spillway:0.1.0-cpu@{DIGEST}"),
        "scheduler": ("elector", True, "before", "spillway:0.1.0-cpu"),
        "worker-pinned": ("spillway", False, "before pull", f"spillway:0.1.0-cuda@{DIGEST}"),
        "worker-canary": ("7", False, "before", "team/patched:1.10"),
        "worker-cpu": ("spillway", False, "before pull", "spillway:0.1.0-cpu"),
    }
    (account,) = cluster().get(namespace, "serviceaccounts")["items"]
    assert account["metadata"]["name"] == "spillway" and account["metadata"]["annotations"]["cloud/role"] == "123"
    elector = f"--as=system:serviceaccount:{namespace}:elector"
    assert cluster().kubectl("auth", "can-i", "update", "lease/spillway-scheduler", "-n", namespace, elector) == "yes\n"


def test_a_cpu_request_with_no_limit_sets_the_threads():
    def cpus(request, **more):
        return {"resources": {"requests": {"cpu": request}}} | more

    cases = [
        ({}, [3]),
        (cpus(16, gpu="none"), [16]),
        (cpus("7000m", gpu="none"), [7]),
        (cpus(2.5, gpu="none"), [2]),
        (cpus("500m"), [1]),
        (cpus("32", devices=4), [7]),
        (cpus("32", devices=4, pipelineParallelSize=2), [15]),
        (cpus("32", pipelineParallelSize=2, replicas=2), [31]),
        ({"resources": {"limits": {"cpu": 8}}}, []),
        ({"args": ["--moe-cpu-threads=0"]}, [0]),
        ({"env": [{"name": "SPILLWAY_MOE_CPU_THREADS", "value": "9"}]}, []),
    ]
    pods = templates(render({"pools": {f"p{index}": pool for index, (pool, _) in enumerate(cases)}}))
    for index, (pool, expected) in enumerate(cases):
        args = " ".join(pods[f"worker-p{index}"]["spec"]["containers"][0]["args"])
        assert [*map(int, re.findall(r"--moe-cpu-threads=(\d+)", args))] == expected, pool


def test_only_a_pool_that_interleaves_gets_a_capability():
    pods = templates(render({"pools": {"a": {"numaInterleave": True}, "b": {}}}))
    found = {name: pod["spec"]["containers"][0]["securityContext"]["capabilities"] for name, pod in pods.items()}
    assert found.pop("worker-a") == {"drop": ["ALL"], "add": ["SYS_NICE"]}
    assert [*found.values()] == [{"drop": ["ALL"]}] * 3


def test_an_amd_pool_with_no_render_group_is_warned_of():
    notes = install(
        cluster().namespace(), {"worker": {"gpu": "amd"}, "pools": {"a": {}, "b": {"supplementalGroups": [110]}}}
    )
    assert [("stat -c %g /dev/kfd" in part) for part in notes.split("Pool ")[1:]] == [True, False]


def test_each_pool_gets_its_own_image_device_and_cache(everything):
    def summary(name):
        spec = templates(everything)[f"worker-{name}"]["spec"]
        (container,) = spec["containers"]
        device = next(arg for arg in container["args"] if arg.startswith("--device="))
        cache = next(([*volume.keys() - {"name"}][0] for volume in spec["volumes"] if volume["name"] == "cache"), None)
        return container["image"], device, container["resources"].get("limits"), cache, "16GiB" in container["args"]

    assert [summary(name) for name in EVERYTHING["pools"]] == [
        ("team/spillway:1.2-cuda", "--device=cuda:0", {"nvidia.com/gpu": 1}, None, True),
        ("team/spillway:1.2-cuda", "--device=cuda:0", {"nvidia.com/mig-3g.40gb": 1}, "emptyDir", True),
        ("team/spillway:1.2-rocm", "--device=hip:0", {"amd.com/gpu": 1}, "persistentVolumeClaim", True),
        ("team/spillway:1.2-cpu", "--device=cpu", None, None, False),
    ]
    pools = of_kind(everything, "StatefulSet")
    assert [pools[f"worker-{name}"]["spec"].get("replicas") for name in EVERYTHING["pools"]] == [None, 0, 1, None]
    assert pools["worker-large"]["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] == "fast"
    tolerations = templates(everything)["worker-large"]["spec"]["tolerations"]
    assert [toleration["key"] for toleration in tolerations] == ["a", "nvidia.com/gpu"]


def test_a_pod_gets_a_gpu_for_each_worker_and_only_a_groups_pool_reaches_its_stages():
    objects = render(MONITORED | GROUPS | {"tls": {"existingSecret": "tls"}})
    wide, long = (templates(objects)[f"worker-{name}"]["spec"]["containers"][0] for name in GROUPS["pools"])
    assert wide["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert {"--device=cuda:0,cuda:1,cuda:2,cuda:3", "--share-weights=on", "--layer-split=30,10"} <= {*wide["args"]}
    assert "--advertise-host=$(POD_NAME).spillway-metrics.default.svc" in long["args"]
    (metric,) = of_kind(objects, "HorizontalPodAutoscaler")["worker-wide"]["spec"]["metrics"]
    assert metric["external"]["target"]["averageValue"] == "32"
    policies = of_kind(objects, "NetworkPolicy")
    (rule,) = policies["worker-long"]["spec"]["ingress"]
    assert [port["port"] for port in rule["ports"]] == [1921, 1922] and "worker-wide" not in policies
    assert rule["from"] == [{"podSelector": policies["worker-long"]["spec"]["podSelector"]}]


def test_budgets_and_autoscalers_each_govern_one_workload(everything):
    pods = templates(everything)
    budgets = of_kind(everything, "PodDisruptionBudget")
    assert budgets.keys() == pods.keys() - {"worker-cpu"}
    for name, budget in budgets.items():
        selector = budget["spec"]["selector"]["matchLabels"]
        assert [other for other, pod in pods.items() if selects(selector, pod["metadata"]["labels"])] == [name]
    scalers = of_kind(everything, "HorizontalPodAutoscaler")
    assert scalers.keys() == {"gateway", "worker-large", "worker-cpu"}
    for name, scaler in scalers.items():
        target = scaler["spec"]["scaleTargetRef"]
        assert (
            target["name"] == f"spillway-{name}" and "replicas" not in of_kind(everything, target["kind"])[name]["spec"]
        )


def test_the_network_policies_let_only_the_release_reach_the_scheduler(everything):
    labels = {name: pod["metadata"]["labels"] for name, pod in templates(everything).items()}
    policies = [policy["spec"] for policy in of_kind(everything, "NetworkPolicy").values()]

    def open_ports(caller, name):
        applying = [policy for policy in policies if selects(policy["podSelector"]["matchLabels"], labels[name])]
        assert applying, f"nothing isolates {name}"
        return {
            rule["ports"][0]["port"]
            for policy in applying
            for rule in policy["ingress"]
            if "from" not in rule or any(selects([*peer.values()][0]["matchLabels"], caller) for peer in rule["from"])
        }

    assert all(open_ports({}, name) == {9090} for name in labels)
    assert all(open_ports(caller, "scheduler") == {1920, 9090} for caller in labels.values())
    assert open_ports({"team": "apps"}, "gateway") == {1919, 9090}


def test_the_schedulers_account_may_touch_only_its_lease():
    namespace = cluster().namespace()
    install(namespace, {})

    def may(verb, what):
        account = f"system:serviceaccount:{namespace}:spillway-scheduler"
        return cluster().run("kubectl", "auth", "can-i", verb, what, "-n", namespace, "--as", account).stdout.strip()

    assert may("update", "lease/spillway-scheduler") == "yes"
    assert [may("update", "lease/other"), may("delete", "lease/spillway-scheduler"), may("get", "secrets")] == [
        "no"
    ] * 3


def test_an_upgrade_keeps_the_secrets_and_restarts_only_what_changed():
    namespace = cluster().namespace()

    def state():
        objects = cluster().get(namespace, "deployments,statefulsets,secrets")["items"]
        workloads = of_kind(objects, "Deployment", "StatefulSet")
        secrets = {name: it["data"] for name, it in of_kind(objects, "Secret").items() if "helm" not in it["type"]}
        return secrets, {name: workload["metadata"]["generation"] for name, workload in workloads.items()}

    notes = install(namespace, {"pools": {"large": {}, "old": {}}})
    secrets, _ = state()
    (command,) = re.findall(r"KEY=\$\(kubectl (.*) \| base64 -d\)", notes)
    assert cluster().kubectl(*shlex.split(command)) == secrets["api-key"]["api-key"] and len(secrets) == 3
    install(namespace, {"pools": {"large": {"model": "a/b"}, "new": {}}})
    assert state() == (secrets, {"gateway": 1, "scheduler": 1, "worker-large": 2, "worker-new": 1})

    # Kubernetes lets no pool change its claims, so this one keeps them.
    pools = EVERYTHING["pools"] | {"large": EVERYTHING["pools"]["large"] | {"cache": {"storageClassName": ""}}}
    assert "HIP back end has not been run" in install(namespace, EVERYTHING | {"pools": pools})
    assert state()[0] == {"token": secrets["token"]}
    assert "There is no API key" in install(namespace, {"apiKey": OFF})
    cluster().helm("uninstall", "spillway", "-n", namespace)
    assert cluster().get(namespace, "all,secrets,roles,networkpolicies,servicemonitors")["items"] == []
