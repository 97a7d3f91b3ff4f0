"""A real Kubernetes API server, with its etcd, on free loopback ports. It has no nodes, so no pod ever runs.

cluster = kube.shared()
namespace = cluster.namespace()
cluster.kubectl("-n", namespace, "create", "serviceaccount", "app")
Process("scheduler", "--lease", "x", env={"KUBECONFIG": str(cluster.kubeconfig_of(namespace, "app"))})
"""

import atexit
import contextlib
import functools
import json
import secrets
import ssl
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import programs


class Cluster:
    """An API server's address, and the means to talk to it as its administrator."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = harness.free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate = folder / "certs/apiserver.crt"
        self.token = secrets.token_hex(16)
        self.kubeconfig = self._write_kubeconfig(self.token, "default")

    def _write_kubeconfig(self, token: str, namespace: str) -> Path:
        server = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def kubeconfig_of(self, namespace: str, service_account: str) -> Path:
        """A kubeconfig with the rights of a service account and no others."""
        token = self.kubectl("-n", namespace, "create", "token", service_account).strip()
        return self._write_kubeconfig(token, namespace)

    def run(self, program: str, *arguments: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs kubectl or helm against this server and no other, whether it succeeds or not."""
        env = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        command = [programs.find(program), *map(str, arguments)]
        return subprocess.run(command, env=env, input=stdin, capture_output=True, text=True, timeout=harness.TIMEOUT)

    def _output(self, program: str, *arguments: object, stdin: str = "") -> str:
        done = self.run(program, *arguments, stdin=stdin)
        assert done.returncode == 0, f"{done.args} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return self._output("kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments: object, stdin: str = "") -> str:
        return self._output("helm", *arguments, stdin=stdin)

    def get(self, namespace: str, *what: str) -> Any:
        """What `kubectl get` shows, as JSON."""
        return json.loads(self.kubectl("-n", namespace, "get", *what, "-o", "json"))

    def namespace(self) -> str:
        """Makes a namespace for one test."""
        name = f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", name)
        return name

    def is_ready(self) -> bool:
        request = urllib.request.Request(f"{self.url}/readyz", headers={"Authorization": f"Bearer {self.token}"})
        try:
            trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
            urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request, timeout=10).close()
        except OSError:
            return False
        return True


@contextlib.contextmanager
def daemon(folder: Path, program: str, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program in `folder`, where PROGRAM.log gets its output, and kills it on the way out."""
    with (folder / f"{program}.log").open("ab") as log:
        command = [programs.find(program), *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def start() -> Iterator[Cluster]:
    """An API server of the caller's own. It takes about 8 s and 300 MB."""
    with tempfile.TemporaryDirectory(prefix="spillway-kube-") as name:
        folder = Path(name)
        cluster = Cluster(folder)
        (folder / "tokens.csv").write_text(f"{cluster.token},admin,1,system:masters\n")
        subprocess.run([programs.find("openssl"), "genrsa", "-out", folder / "sa.key"], check=True, capture_output=True)
        store, peers = (f"http://127.0.0.1:{harness.free_port()}" for _ in range(2))
        etcd_flags = [
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peers}",
        ]
        server_flags = [
            f"--etcd-servers={store}",
            f"--secure-port={cluster.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=sa.key",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.96.0.0/16",
        ]
        with daemon(folder, "etcd", *etcd_flags) as etcd, daemon(folder, "kube-apiserver", *server_flags) as server:

            def ready() -> bool:
                alive = etcd.poll() is None and server.poll() is None
                assert alive, "".join(log.read_text()[-2000:] for log in folder.glob("*.log"))
                return cluster.is_ready()

            harness.wait_until(ready, "kube-apiserver")
            yield cluster


@functools.cache
def shared() -> Cluster:
    """The one API server of this process's tests, each of which keeps to a namespace of its own."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(start())
