"""Runs what the chart and the Compose file describe as local processes, in the place of a container runtime.

A container keeps its image's variables, and its own command, variables and probes. Only what stands for its namespaces
is changed: it listens on free ports of the loopback address, its mounts are folders, and a Service is a relay.
"""

import base64
import contextlib
import http.client
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import harness
import kube
from operations import Relay

DEPLOY = harness.ROOT / "deploy"
CHART = DEPLOY / "helm/spillway"
PORT_FLAG = re.compile(r"(--(?:metrics-)?port=|SPILLWAY_METRICS_PORT=)(\d+)")
# What could lead a process to any cluster but the test's own.
HIDDEN = ["KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HTTPS_PROXY", "https_proxy"]


def image_variables(image: str) -> dict[str, str]:
    """What the last stage of an image's Dockerfile sets."""
    stage = (DEPLOY / f"docker/Dockerfile.{image.rpartition('-')[2]}").read_text().split("\nFROM ")[-1]
    pairs = (pair for line in re.findall(r"^ENV (.*)", stage, re.MULTILINE) for pair in shlex.split(line))
    return dict(pair.split("=", 1) for pair in pairs)


class Container(harness.Process):
    """`mounts` gives a folder for each path in the container, and `hosts` an address for each HOST:PORT."""

    def __init__(
        self,
        image: str,
        args: Sequence[str],
        env: Mapping[str, str],
        mounts: Mapping[str, Path],
        hosts: Mapping[str, str],
    ) -> None:
        self.ports: dict[int, int] = {}
        devices = max((arg.count(",") + 1 for arg in args if arg.startswith("--device=")), default=1)

        def localize(setting: str) -> str:
            if port := PORT_FLAG.fullmatch(setting):
                return f"{port[1]}{self.ports.setdefault(int(port[2]), harness.free_port(devices))}"
            name, equals, value = setting.partition("=")
            if name == "--scheduler":
                value = hosts[value]
            elif value == "0.0.0.0" or name == "--advertise-host":
                value = "127.0.0.1"
            elif mount := next((path for path in mounts if Path(value).is_relative_to(path)), None):
                value = str(mounts[mount] / Path(value).relative_to(mount))
            return name + equals + value

        variables = (localize(f"{name}={value}") for name, value in {**image_variables(image), **env}.items())
        own = dict(variable.split("=", 1) for variable in variables)
        super().__init__(*map(localize, args), env={**dict.fromkeys(HIDDEN), **own})

    def request(self, port: int, path: str, body: str | None = None, key: str = "", host: str = "") -> harness.Reply:
        """A GET, or a POST of JSON, to one of the container's ports, once that is open."""
        wanted = {"Content-Type": "application/json", "Authorization": key and f"Bearer {key}", "Host": host}
        headers = {name: value for name, value in wanted.items() if value}

        def ask() -> harness.Reply | None:
            assert self.process.poll() is None, self.log()
            connection = http.client.HTTPConnection("127.0.0.1", self.ports[port], timeout=harness.TIMEOUT)
            with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
                connection.request("POST" if body else "GET", path, body, headers)
                response = connection.getresponse()
                return harness.Reply(response.status, response.headers, response.read().decode())
            return None

        return harness.wait_until(ask, f"port {port}")


def selects(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    return selector.items() <= labels.items()


def secret(namespace: str, name: str) -> dict[str, str]:
    data = kube.shared().get(namespace, "secret", name)["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


class Pod(Container):
    """A workload's pod, with Secrets and a service account from the API server. `claims` gives each claim's folder."""

    def __init__(self, workload: Any, index: int, folder: Path, claims: Mapping[str, Path], hosts: Mapping[str, str]):
        self.name = f"{workload['metadata']['name']}-{index}"
        self.labels = workload["spec"]["template"]["metadata"]["labels"]
        namespace, spec = workload["metadata"]["namespace"], workload["spec"]["template"]["spec"]
        (self.spec,) = spec["containers"]

        def value(variable: Any) -> str:
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    return secret(namespace, name)[key]
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    return self.name
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    return "127.0.0.1"
            return variable["value"]

        def volume(name: str) -> Path:
            source = next((volume for volume in spec["volumes"] if volume["name"] == name), {})
            if "persistentVolumeClaim" in source:
                return claims[source["persistentVolumeClaim"]["claimName"]]
            path = folder / self.name / name
            path.mkdir(parents=True, exist_ok=True)
            for file, text in secret(namespace, source["secret"]["secretName"]).items() if "secret" in source else ():
                (path / file).write_text(text)
            return path

        def resolve(container: Any) -> tuple[str, list[str], dict[str, str], dict[str, Path]]:
            env: dict[str, str] = {}

            def expand(text: str) -> str:
                return re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], text)

            for source in container.get("envFrom", []):
                env |= secret(namespace, source["secretRef"]["name"])
            for variable in container["env"]:
                env[variable["name"]] = expand(value(variable))
            mounts = {mount["mountPath"]: volume(mount["name"]) for mount in container["volumeMounts"]}
            if spec["automountServiceAccountToken"]:
                mounts["/account"] = kube.shared().kubeconfig_of(namespace, spec["serviceAccountName"])
                env["KUBECONFIG"] = "/account"
            return container["image"], [*map(expand, container["args"])], env, mounts

        for container in spec.get("initContainers", []):
            with Container(*resolve(container), hosts) as step:
                assert step.process.wait(harness.TIMEOUT) == 0, step.log()
        image, args, env, mounts = resolve(self.spec)
        self.api_key = env.get("SPILLWAY_API_KEY", "")
        super().__init__(image, args, env, mounts, hosts)

    def port(self, name: str) -> int:
        return next(port["containerPort"] for port in self.spec["ports"] if port["name"] == name)

    def passes(self, probe: str) -> bool:
        """Whether its "startup", "liveness" or "readiness" probe succeeds."""
        target = self.spec[f"{probe}Probe"]["httpGet"]
        return self.request(self.port(target["port"]), target["path"]).status == 200


class Release(contextlib.ExitStack):
    """Runs a pod for each replica of each workload in a namespace."""

    def __init__(self, namespace: str, folder: Path, claims: Mapping[str, Path]) -> None:
        super().__init__()
        self.namespace, self._folder, self._claims = namespace, folder, claims
        self.pods: list[Pod] = []

    def start(self) -> None:
        objects = kube.shared().get(self.namespace, "deployments,statefulsets,services")["items"]
        services = [service for service in objects if service["kind"] == "Service"]
        relays = [self.enter_context(contextlib.closing(Relay())) for _ in services]
        ports = [service["spec"]["ports"][0] for service in services]
        self._services = list(zip(services, ports, relays, strict=True))
        self._hosts = {
            f"{service['metadata']['name']}:{port['port']}": relay.address for service, port, relay in self._services
        }
        # Schedulers start first, so that their relay has somewhere to go, and so they stop last.
        workloads = [workload for workload in objects if workload["kind"] != "Service"]
        for workload in sorted(workloads, key=lambda workload: "scheduler" not in workload["metadata"]["name"]):
            for index in range(workload["spec"]["replicas"]):
                self._run(workload, index)

    def replace(self, name: str, index: int) -> Pod:
        """Replaces a pod, if there is one, by one from its workload's present template."""
        workload = kube.shared().get(self.namespace, name)
        for pod in self.named(f"{workload['metadata']['name']}-{index}"):
            self.delete(pod)
        return self._run(workload, index)

    def _run(self, workload: Any, index: int) -> Pod:
        self.pods.append(self.enter_context(Pod(workload, index, self._folder, self._claims, self._hosts)))
        self._route()
        return self.pods[-1]

    def _route(self) -> None:
        for service, port, relay in self._services:
            members = [pod for pod in self.pods if selects(service["spec"]["selector"], pod.labels)]
            relay.ports = [pod.ports[pod.port(port["targetPort"])] for pod in members]

    def delete(self, pod: Pod) -> int:
        """Stops a pod as a kubelet does, and returns its exit code."""
        self.pods.remove(pod)
        self._route()
        return pod.stop()

    def named(self, words: str) -> list[Pod]:
        return [pod for pod in self.pods if words in pod.name]
