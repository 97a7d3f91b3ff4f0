"""`--model OWNER/NAME`: which files are downloaded, and the standard hub cache."""

import json
import socket
from hashlib import sha1

import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load, save

import gguf_files
import tiny
from harness import SMOLLM2, run, serve
from mock_hub import COMMIT, MODEL, Cut, Hub, read_folder, variables

SHARD = "model-00001-of-00001.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path):
    files = read_folder(tiny.write(tmp_path / "original"))
    files[SHARD] = files.pop("model.safetensors")
    files[INDEX] = json.dumps({"weight_map": dict.fromkeys(load(files[SHARD]), SHARD)}).encode()
    unused = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"]
    with Hub(files | dict.fromkeys(unused, b"unused")) as hub:
        yield hub


@pytest.fixture
def gguf_hub(hub, tmp_path):
    """The same hub, with three quantizations and their companions in place of safetensors."""
    for name, per_shard in [("tiny-Q4_K_M.gguf", 0), ("tiny-UD-Q4_K_M.gguf", 0), ("Q8_0/tiny-Q8_0.gguf", 6)]:
        gguf_files.tiny(tmp_path / "repository" / name, gguf_files.LETTERS | {"general.name": name}, (), per_shard)
    hub.files = read_folder(tmp_path / "repository")
    hub.files |= dict.fromkeys(["config.json", "mmproj-Q8_0.gguf", "mtp-tiny-Q8_0.gguf", "mmproj-F16.gguf"], b"unused")
    return hub


@pytest.fixture
def closed_port():
    """A port that is ours and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def assert_serves(server, name):
    assert server.wait_loaded()["status"] == "ok"
    body = {"model": name, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}
    reply = server.post("/v1/completions", body).json()
    assert (reply["model"], reply["choices"][0]["text"]) == (name, " Paris")


@pytest.mark.parametrize("offline", ["1", None], ids=["told-offline", "hub-unreachable"])
def test_a_cache_that_python_filled_works_offline(smollm2, closed_port, offline):
    with serve(model=SMOLLM2, env={**variables(closed_port), "HF_HUB_OFFLINE": offline}) as server:
        assert_serves(server, SMOLLM2)


def test_the_real_hub_fills_an_empty_cache_that_python_can_read(smollm2, tmp_path):
    with serve(model=SMOLLM2, env={"HF_HUB_CACHE": str(tmp_path)}) as server:
        assert_serves(server, SMOLLM2)
        assert f"downloading {SMOLLM2}" in server.log()
    with open(try_to_load_from_cache(SMOLLM2, "model.safetensors", cache_dir=tmp_path), "rb") as weights:
        assert sha1(weights.read()).digest() == sha1((smollm2 / "model.safetensors").read_bytes()).digest()


def test_only_the_needed_files_are_fetched_and_probes_answer_meanwhile(hub, tmp_path):
    hub.fail(SHARD, Cut(0.5, stalls=True))
    with serve(model=MODEL, env=hub.variables(tmp_path) | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}, expect=None) as server:
        size = len(hub.files[SHARD])

        def is_halfway(health):
            progress = health["workers"] and health["workers"][0]["progress"]
            return progress and 0.49 * size <= progress["done"] <= 0.5 * size

        health = server.wait_for_health(is_halfway, "the download to show")
        progress = health["workers"][0]["progress"]
        assert (health["status"], progress["stage"], progress["total"]) == ("loading", f"downloading {MODEL}", size)
        assert server.get("/livez").status == 200
        hub.flowing.set()
        assert server.wait_loaded()["status"] == "ok"
        assert "namesake" not in server.log() and "is lost" not in server.log()
    assert hub.downloaded() == ["config.json", SHARD, INDEX, "tokenizer.json"]


def test_a_single_file_wins_over_a_stale_index_as_in_transformers(hub, tmp_path):
    hub.files["model.safetensors"] = hub.files.pop(SHARD)
    assert served_name(MODEL, hub.variables(tmp_path)) == MODEL


def test_a_model_that_cannot_be_had_is_one_line(hub, closed_port, tmp_path):
    def attempt(model, **env):
        return run("serve", "--port", 0, "--model", model, env=hub.variables(tmp_path) | env)

    attempt("someone/else").assert_mistake("no such model", "someone/else")
    attempt(MODEL, HF_ENDPOINT="mirror.example").assert_mistake("HF_ENDPOINT")
    attempt(MODEL, HF_HUB_DOWNLOAD_TIMEOUT="1m").assert_mistake("HF_HUB_DOWNLOAD_TIMEOUT")
    attempt(MODEL, TRANSFORMERS_OFFLINE="1").assert_mistake("unset TRANSFORMERS_OFFLINE")
    del hub.files[INDEX]
    attempt(MODEL).assert_mistake("no safetensors")
    hub.files["adapter_config.json"] = b"{}"
    attempt(MODEL).assert_mistake("an adapter, not a model")
    assert hub.downloaded() == []
    # A command that serves nobody does not wait for the hub to return.
    run("bench", "--model", MODEL, env=variables(closed_port, tmp_path)).assert_mistake(MODEL, "cannot be reached")


def configured(**changes):
    return lambda files: {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def without_a_tensor(files):
    return {SHARD: save({name: it for name, it in load(files[SHARD]).items() if name != "model.norm.weight"})}


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (configured(model_type="mamba"), "mamba"),
        (configured(quantization_config={"quant_method": "bitsandbytes"}), "bitsandbytes"),
        (without_a_tensor, "norm.weight"),
    ],
)
def test_a_model_that_cannot_run_is_refused_from_its_headers_until_the_hub_has_another(hub, tmp_path, change, word):
    sound = hub.files
    hub.files = sound | change(sound)
    with serve(model=MODEL, env=hub.variables(tmp_path), expect=None) as server:
        health = server.wait_for_health(lambda health: word in (health["reason"] or ""), "the refusal")
        assert health["status"] == "unavailable" and MODEL in health["reason"] and ".outline" not in health["reason"]
        assert not hub.downloads(SHARD) and word in server.log()
        hub.older[hub.commit], hub.commit, hub.files = hub.files, "1" * 40, sound
        assert server.wait_loaded()["status"] == "ok"


def test_a_gguf_that_cannot_run_costs_one_piece_of_its_start(hub, tmp_path):
    tokens = {"tokenizer.ggml.tokens": [f"t{n}" for n in range(20_000)], "tokenizer.ggml.scores": [0.0] * 20_000}
    path = gguf_files.tiny(tmp_path / "a.gguf", gguf_files.LETTERS | tokens | {"general.architecture": "mamba"})
    hub.files = {path.name: path.read_bytes()}
    run("chat", "--model", MODEL, "hello", env=hub.variables(tmp_path)).assert_mistake(f"{MODEL}/a.gguf", "mamba")
    assert hub.reach() == {path.name: 1 << 20}


@pytest.mark.parametrize("name", ["adapter_config.json", "adapters.safetensors", "pytorch_lora_weights.safetensors"])
def test_an_adapter_beside_the_weights_is_refused_before_they_are_fetched(hub, tmp_path, name):
    hub.files[name] = b"{}"
    for command in (("inspect", MODEL), ("convert", "--model", MODEL, "--format", "bf16", "--out", tmp_path / "out")):
        run(*command, env=hub.variables(tmp_path)).assert_mistake(name, "merge")
    assert not hub.downloads(SHARD)


def served_name(model, env=None):
    with serve(model=model, env=env, expect="ok") as server:
        return server.post("/v1/completions", {"prompt": "ab", "max_tokens": 1}).json()["model"]


def test_a_tag_fetches_its_shards_and_one_mmproj_and_then_needs_no_hub(gguf_hub, closed_port, tmp_path):
    model, shards = f"{MODEL}:q8_0", [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    online, unreachable = gguf_hub.variables(tmp_path), variables(closed_port, tmp_path)
    offline = unreachable | {"HF_HUB_OFFLINE": "1"}
    assert served_name(model, online) == model
    assert sorted(set(gguf_hub.downloaded())) == [*shards, "mmproj-F16.gguf"]

    assert served_name(model, offline) == model
    assert served_name(MODEL, unreachable) == MODEL
    run("serve", "--port", 0, "--model", f"{MODEL}:Q4_K_M", env=offline).assert_mistake("only Q8_0", "HF_HUB_OFFLINE")
    snapshot = tmp_path / f"hub/models--someone--model/snapshots/{COMMIT}"
    assert served_name(snapshot) == MODEL
    assert served_name(snapshot / shards[1]) == "tiny-Q8_0"

    gguf_hub.requests = []
    assert served_name(MODEL, online) == MODEL
    assert set(gguf_hub.downloaded()) == {"tiny-Q4_K_M.gguf"}


def test_a_tag_that_picks_nothing_lists_those_that_do(gguf_hub, tmp_path):
    def attempt(tag):
        return run("serve", "--port", 0, "--model", MODEL + tag, env=gguf_hub.variables(tmp_path))

    attempt(":F16").assert_mistake(MODEL, "tagged F16, only Q8_0, Q4_K_M, UD-Q4_K_M")
    attempt(":tiny").assert_mistake("several", "Q8_0, Q4_K_M, UD-Q4_K_M")
    del gguf_hub.files["Q8_0/tiny-Q8_0-00002-of-00002.gguf"]
    attempt(":Q8_0").assert_mistake("lacks the shard Q8_0/tiny-Q8_0-00002-of-00002.gguf")
    assert gguf_hub.downloaded() == []
