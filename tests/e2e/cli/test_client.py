"""How `chat` and `bench` reach a server: over TLS, and past a proxy that must not see loopback calls."""

import contextlib
import json
import select
import socket
import socketserver
import ssl
import threading

import pytest

from harness import free_port, run
from operations import Authority

BENCH = ("bench", "4:2:1", "--rounds", 1, "--json")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def https(server, authority):
    """The URL of a reverse proxy that ends TLS in front of the server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("front"))
    port = int(server.url.rsplit(":", 1)[1])

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                contextlib.suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as near,
                socket.create_connection(("127.0.0.1", port)) as far,
            ):
                while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                    (far if source is near else near).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as front:
        front.daemon_threads = True
        threading.Thread(target=front.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{front.server_address[1]}"
        front.shutdown()


def dead_proxy():
    url = f"http://127.0.0.1:{free_port()}"
    proxies = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "ALL_PROXY": url, "NO_PROXY": ""}
    return proxies | {name.lower(): value for name, value in proxies.items()}


def test_https_with_a_trusted_certificate_and_no_proxy_on_loopback(https, authority):
    done = run(*BENCH, "--url", https, env={"SSL_CERT_FILE": str(authority.certificate), **dead_proxy()})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["cases"][0]["first_token_ms"] > 0


def test_https_with_an_untrusted_certificate(https, tmp_path):
    env = {"SSL_CERT_FILE": str(Authority(tmp_path / "other").certificate)}
    run(*BENCH, "--url", https, env=env).assert_mistake("cannot reach", "certificate")
    run("chat", "--url", https, "hello", env=env).assert_mistake("cannot reach", "certificate")


def test_plain_http_needs_no_certificates_and_takes_no_proxy(server, tmp_path):
    env = {"SSL_CERT_FILE": str(tmp_path / "absent"), "SSL_CERT_DIR": str(tmp_path), **dead_proxy()}
    done = run(*BENCH, "--url", server.url, env=env)
    assert done.returncode == 0, done.stderr
