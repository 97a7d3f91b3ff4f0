"""A Hugging Face hub on loopback for one model, with a CDN on a second port, and faults to order.

with Hub(files) as hub:
    hub.fail("chat_template.jinja", Status(429, {"Retry-After": 1}))
    run("inspect", MODEL, env=hub.variables(tmp_path))
"""

import contextlib
import json
import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

MODEL = "someone/model"
COMMIT = "c0ffee".ljust(40, "0")
# Stands for the request for the list of files, where a file's name is expected.
LISTING = "(listing)"
PAGE = b"<html>Something went wrong</html>"


@dataclass
class Status:
    """An error page in place of the reply."""

    code: int
    headers: Mapping[str, object] = field(default_factory=dict)


@dataclass
class Cut:
    """The reply stops after this share of its body, and hangs up or stalls."""

    share: float
    stalls: bool = False


@dataclass
class Flip:
    """The reply's last byte is wrong."""


Fault = Status | Cut | Flip


@dataclass
class Request:
    method: str
    name: str
    on_cdn: bool
    link: str
    authorization: str | None
    time: float
    # What was asked of a file.
    start: int = 0
    end: int = 0
    is_download: bool = False


def read_folder(folder: Path) -> dict[str, bytes]:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def is_lfs(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf", ".q4nx", ".ftw"))


def blob_id(data: bytes) -> str:
    return sha1(b"blob %d\0" % len(data) + data).hexdigest()


def variables(port: int, home: Path | None = None) -> dict[str, str | None]:
    """Variables that put the hub on a local port, with no token, and the cache in `home` if it is given."""
    unset = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_TOKEN"]
    unset += ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN_PATH"] if home else []
    place = {"HF_HOME": str(home)} if home else {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    return dict.fromkeys(unset) | place | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}


class Hub:
    """Serves `files` as the main branch, or whatever a folder holds at the time."""

    def __init__(self, files: dict[str, bytes] | Path) -> None:
        self.files, self.commit = files, COMMIT
        self.older: dict[str, dict[str, bytes]] = {}
        self.etags: dict[str, str] = {}
        self.requests: list[Request] = []
        self.has_ranges, self.prefix, self.token = True, "", None
        self.faults: dict[tuple[str, str], list[Fault]] = {}
        # A stalled reply goes on once this is set.
        self.flowing = threading.Event()
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in ("hub", "cdn")]
        self.port, self.cdn_port = (server.server_port for server in self.servers)

    def __enter__(self) -> Self:
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.flowing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def variables(self, home: Path) -> dict[str, str | None]:
        return variables(self.port, home) | {"HF_ENDPOINT": f"http://127.0.0.1:{self.port}{self.prefix}/"}

    def fail(self, name: str, *faults: Fault, on: str = "download") -> None:
        """Spoils one request for each fault: a "download", which runs to the file's end, a "range" or a "HEAD"."""
        self.faults[name, on] = list(faults)

    def downloads(self, name: str | None = None) -> list[Request]:
        return [it for it in self.requests if it.is_download and name in (None, it.name)]

    def downloaded(self) -> list[str]:
        return sorted(it.name for it in self.downloads())

    def reach(self) -> dict[str, int]:
        """How far into each file it was asked to go."""
        return {it.name: it.end for it in sorted(self.requests, key=lambda it: it.end) if it.end}

    def tree(self, revision: str) -> dict[str, bytes] | None:
        if revision not in ("main", self.commit):
            return self.older.get(revision)
        return read_folder(self.files) if isinstance(self.files, Path) else self.files

    def etag(self, name: str, data: bytes) -> str:
        return self.etags.get(name) or (sha256(data).hexdigest() if is_lfs(name) else blob_id(data))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        hub = self.hub = self.server.hub
        path, on_cdn = unquote(urlsplit(self.path).path), self.server.server_port == hub.cdn_port
        api = re.fullmatch(rf"{hub.prefix}/api/models/{MODEL}/(revision|tree)/(\w+)", path)
        file = re.fullmatch(rf"(?:{hub.prefix}/{MODEL}/resolve|/moved|/signed)/(\w+)/(.+)", path)
        revision, name = (api[2], LISTING) if api else file.groups() if file else ("", "")
        self.seen = Request(self.command, name, on_cdn, self.path, self.headers["Authorization"], time.monotonic())
        hub.requests.append(self.seen)
        files, commit = hub.tree(revision), hub.commit if revision == "main" else revision
        if files is None or file and name not in files:
            self.reply(404, PAGE, {"X-Error-Code": "EntryNotFound" if files else "RepoNotFound"})
        elif api:
            self.reply(200, json.dumps(self.listing(api[1], commit, files)).encode(), {}, self.fault("download"))
        elif hub.token and not on_cdn and self.seen.authorization != f"Bearer {hub.token}":
            self.reply(403 if self.seen.authorization else 401, PAGE, {"X-Error-Code": "GatedRepo"})
        elif is_lfs(name) and not path.startswith("/signed/"):
            self.redirect(commit, name, files[name])
        else:
            self.send_file(commit, name, files[name])

    do_HEAD = do_GET

    def listing(self, route: str, commit: str, files: dict[str, bytes]) -> object:
        if route == "revision":
            return {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return [{"type": "file", "path": name, "size": len(data), "oid": blob_id(data)} for name, data in files.items()]

    def redirect(self, commit: str, name: str, data: bytes) -> None:
        """From the hub to the CDN, and once more within it, each time with a new signature. Xet is only claimed."""
        route = "signed" if self.seen.on_cdn else "moved"
        link = f"http://127.0.0.1:{self.hub.cdn_port}/{route}/{commit}/{quote(name)}?signature={len(self.hub.requests)}"
        linked = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{self.hub.etag(name, data)}"', "X-Xet-Hash": "e" * 64}
        headers = {"Location": link} | ({} if self.seen.on_cdn else linked | {"X-Linked-Size": len(data)})
        self.reply(302, b"", headers, self.fault("HEAD") if self.command == "HEAD" else None)

    def send_file(self, commit: str, name: str, data: bytes) -> None:
        etag = "e" * 64 if self.seen.on_cdn else self.hub.etag(name, data)
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit}
        if self.command == "HEAD":
            return self.reply(200, data, headers, self.fault("HEAD"))
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), int(asked[2] or len(data) - 1) + 1) if asked else (0, len(data))
        self.seen.start, self.seen.end, self.seen.is_download = start, end, end == len(data)
        fault = self.fault("download" if self.seen.is_download else "range")
        if asked and self.hub.has_ranges:
            self.reply(206, data[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, fault)
        else:
            self.reply(200, data, headers, fault)

    def fault(self, on: str) -> Fault | None:
        faults = self.hub.faults.get((self.seen.name, on))
        return faults.pop(0) if faults else None

    def reply(self, status: int, body: bytes, headers: Mapping[str, object], fault: Fault | None = None) -> None:
        if isinstance(fault, Status):
            status, body, headers = fault.code, PAGE, fault.headers
        elif isinstance(fault, Flip):
            body = body[:-1] + bytes([body[-1] ^ 1])
        sent = int(len(body) * fault.share) if isinstance(fault, Cut) else len(body)
        # A client hangs up when it has enough.
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:sent])
            if isinstance(fault, Cut) and fault.stalls:
                self.hub.flowing.wait()
                self.wfile.write(body[sent:])

    def log_message(self, *_: object) -> None:
        pass
