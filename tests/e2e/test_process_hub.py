"""`--model OWNER/NAME`: downloads, and the standard hub cache."""

import json
import socket
import struct
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import try_to_load_from_cache

import gguf_files
from harness import SMOLLM2, run, serve

MODEL = "someone/sharded"
COMMIT = "c0ffee".ljust(40, "0")
SHARD = "model-00001-of-00001.safetensors"
NEEDED = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json", SHARD}


class Hub(ThreadingHTTPServer):
    """The few routes of the hub that a download uses, for one model."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.downloads = files, []
        self.cut_short = None
        self.flowing = threading.Event()
        self.flowing.set()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        name = path.split("/", 5)[5] if path.startswith(f"/{MODEL}/resolve/") else None
        if name in hub.files:
            body = hub.files[name]
        elif path.startswith(f"/api/models/{MODEL}/tree/"):
            body = json.dumps([{"type": "file", "oid": COMMIT, "size": 1, "path": n} for n in hub.files]).encode()
        elif path.startswith(f"/api/models/{MODEL}"):
            body = json.dumps({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in hub.files]}).encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{sha1(path.encode()).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            if name:
                hub.downloads.append(name)
                hub.flowing.wait()
            self.wfile.write(body[:1000] if name and name == hub.cut_short else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(smollm2):
    weights = (smollm2 / "model.safetensors").read_bytes()
    header = json.loads(weights[8 : 8 + struct.unpack("<Q", weights[:8])[0]])
    index = {"weight_map": {tensor: SHARD for tensor in header if tensor != "__metadata__"}}
    files = {name: (smollm2 / name).read_bytes() for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    files |= {SHARD: weights, "model.safetensors.index.json": json.dumps(index).encode()}
    files |= dict.fromkeys(
        ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"unused"
    )
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.flowing.set()
        hub.shutdown()


@pytest.fixture
def gguf_hub(hub, tmp_path):
    """The same hub, with three quantizations and their companions in place of safetensors."""
    for name, per_shard in [("tiny-Q4_K_M.gguf", 0), ("tiny-UD-Q4_K_M.gguf", 0), ("Q8_0/tiny-Q8_0.gguf", 6)]:
        gguf_files.tiny(tmp_path / "repository" / name, per_shard=per_shard)
    files = (tmp_path / "repository").rglob("*.gguf")
    hub.files = {file.relative_to(tmp_path / "repository").as_posix(): file.read_bytes() for file in files}
    hub.files |= dict.fromkeys(["config.json", "mmproj-Q8_0.gguf", "mtp-tiny-Q8_0.gguf", "mmproj-F16.gguf"], b"unused")
    return hub


@pytest.fixture
def closed_port():
    """A port that is ours and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def endpoint(port, home=None):
    """Variables that put the hub on a local port, with no token, and the cache in `home` if it is given."""
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "127.0.0.1"}
    cache = {"HF_HOME": str(home), "HF_HUB_CACHE": None, "HUGGINGFACE_HUB_CACHE": None} if home else {}
    return {**env, **cache, "HF_HUB_OFFLINE": None}


def check_hub_id(folder, scratch):
    """A folder on the hub converts as it does here, and a second time from the cache alone."""
    with Hub({file.name: file.read_bytes() for file in folder.iterdir()} | {"README.md": b"unused"}) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = endpoint(hub.server_port, scratch / "home")
        flags = ("--format", "bf16", "--no-verify")
        runs = {"local": (folder, env), "fetched": (MODEL, env), "cached": (MODEL, env | {"HF_HUB_OFFLINE": "1"})}
        done = [
            run("convert", "--model", it, "--out", scratch / out, *flags, env=env) for out, (it, env) in runs.items()
        ]
        hub.shutdown()
    assert [it.returncode for it in done] == [0, 0, 0], [it.stderr for it in done]
    assert len({(scratch / out / "model.safetensors").read_bytes() for out in runs}) == 1
    assert "README.md" not in hub.downloads


def assert_serves(server, name):
    assert server.wait_loaded()["status"] == "ok"
    body = {"model": name, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}
    reply = server.post("/v1/completions", body).json()
    assert (reply["model"], reply["choices"][0]["text"]) == (name, " Paris")


@pytest.mark.parametrize("offline", ["1", None], ids=["told-offline", "hub-unreachable"])
def test_a_cache_that_python_filled_works_offline(smollm2, closed_port, offline):
    with serve(model=SMOLLM2, env={**endpoint(closed_port), "HF_HUB_OFFLINE": offline}) as server:
        assert_serves(server, SMOLLM2)


def test_the_real_hub_fills_an_empty_cache_that_python_can_read(smollm2, tmp_path):
    with serve(model=SMOLLM2, env={"HF_HUB_CACHE": str(tmp_path)}) as server:
        assert_serves(server, SMOLLM2)
        assert f"downloading {SMOLLM2}" in server.log()
    with open(try_to_load_from_cache(SMOLLM2, "model.safetensors", cache_dir=tmp_path), "rb") as weights:
        assert sha1(weights.read()).digest() == sha1((smollm2 / "model.safetensors").read_bytes()).digest()


def test_only_the_needed_files_are_fetched_and_probes_answer_meanwhile(hub, tmp_path):
    hub.flowing.clear()
    with serve(model=MODEL, env=endpoint(hub.server_port, tmp_path), expect=None) as server:
        health = server.wait_for_health(lambda health: hub.downloads and health["workers"], "the download to start")
        assert health["status"] == "loading" and server.get("/livez").status == 200
        progress = {"stage": f"downloading {MODEL}", "done": 0, "total": 0}
        server.wait_for_health(lambda health: health["workers"][0]["progress"] == progress, "the download to show")
        hub.flowing.set()
        assert_serves(server, MODEL)
        assert "namesake" not in server.log() and "is lost" not in server.log()
    assert sorted(hub.downloads) == sorted(NEEDED)


def test_a_broken_download_is_not_taken_for_a_model_and_the_next_run_completes_it(hub, tmp_path):
    env = endpoint(hub.server_port, tmp_path)
    hub.cut_short = SHARD
    broken = run("serve", "--port", 0, "--model", MODEL, env=env)
    assert broken.returncode == 1 and f"error: cannot download {MODEL}" in broken.stderr
    run("serve", "--port", 0, "--model", MODEL, env={**env, "HF_HUB_OFFLINE": "1"}).assert_mistake("HF_HUB_OFFLINE")
    hub.cut_short, hub.downloads = None, []
    with serve(model=MODEL, env=env) as server:
        assert_serves(server, MODEL)
    assert hub.downloads == [SHARD]


def test_a_model_that_cannot_be_had_is_one_line(hub, closed_port, tmp_path):
    def attempt(model, port):
        return run("serve", "--port", 0, "--model", model, env=endpoint(port, tmp_path))

    attempt("someone/else", hub.server_port).assert_mistake("no such model", "someone/else")
    attempt(MODEL, closed_port).assert_mistake(MODEL, "cannot be reached")
    del hub.files["model.safetensors.index.json"]
    attempt(MODEL, hub.server_port).assert_mistake("no safetensors")
    assert hub.downloads == []


def served_name(model, env=None):
    with serve(model=model, env=env, expect="ok") as server:
        return server.post("/v1/completions", {"prompt": "ab", "max_tokens": 1}).json()["model"]


def test_a_tag_fetches_its_shards_alone_and_then_needs_no_hub(gguf_hub, closed_port, tmp_path):
    model, shards = f"{MODEL}:q8_0", [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    online, unreachable = endpoint(gguf_hub.server_port, tmp_path), endpoint(closed_port, tmp_path)
    offline = unreachable | {"HF_HUB_OFFLINE": "1"}
    gguf_hub.cut_short = shards[1]
    assert "cannot download" in run("serve", "--port", 0, "--model", model, env=online).stderr
    run("serve", "--port", 0, "--model", model, env=offline).assert_mistake("HF_HUB_OFFLINE")
    gguf_hub.cut_short = None
    assert served_name(model, online) == model
    assert sorted(set(gguf_hub.downloads)) == shards

    assert served_name(model, offline) == model
    assert served_name(MODEL, unreachable) == MODEL
    run("serve", "--port", 0, "--model", f"{MODEL}:Q4_K_M", env=offline).assert_mistake("only Q8_0", "HF_HUB_OFFLINE")
    snapshot = tmp_path / f"hub/models--someone--sharded/snapshots/{COMMIT}"
    assert served_name(snapshot) == MODEL
    assert served_name(snapshot / shards[1]) == "tiny-Q8_0"

    gguf_hub.downloads = []
    assert served_name(MODEL, online) == MODEL
    assert gguf_hub.downloads == ["tiny-Q4_K_M.gguf"]


def test_a_tag_that_picks_nothing_lists_those_that_do(gguf_hub, tmp_path):
    def attempt(tag):
        return run("serve", "--port", 0, "--model", MODEL + tag, env=endpoint(gguf_hub.server_port, tmp_path))

    attempt(":F16").assert_mistake(MODEL, "tagged F16, only Q8_0, Q4_K_M, UD-Q4_K_M")
    attempt(":tiny").assert_mistake("several", "Q8_0, Q4_K_M, UD-Q4_K_M")
    del gguf_hub.files["Q8_0/tiny-Q8_0-00002-of-00002.gguf"]
    attempt(":Q8_0").assert_mistake("lacks the shard Q8_0/tiny-Q8_0-00002-of-00002.gguf")
    assert gguf_hub.downloads == []
