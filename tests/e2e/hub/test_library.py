"""`pull`, `list`, `rm` and `serve --library`, on a hub cache that huggingface_hub reads too."""

import json
import shutil

import pytest
from huggingface_hub import scan_cache_dir

import tiny
from harness import run, serve
from mock_hub import COMMIT, MODEL, read_folder

NEWER = "beef".ljust(40, "0")


@pytest.fixture
def env(hub, tmp_path):
    tiny.write(hub.folder)
    return hub.variables(tmp_path / "home")


def report(*arguments, env):
    done = run(*arguments, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def names(env, *flags):
    return [model["name"] for model in report("list", "--device", "cpu", *flags, env=env)["models"]]


def test_a_model_is_pulled_updated_and_deleted(hub, env, tmp_path):
    cache, size = tmp_path / "home/hub", (hub.folder / "model.safetensors").stat().st_size
    assert names(env) == [] and "spillway pull" in run("list", env=env).stdout
    pulled = report("pull", MODEL, env=env)
    assert (pulled["name"], pulled["commit"], pulled["bytes"]) == (MODEL, COMMIT, size)
    [row] = report("list", "--device", "cpu", env=env)["models"]
    assert (row["bytes"], row["fits"], row["architecture"], row["max_model_len"]) == (size, True, "mixtral", 1024)
    [row] = report("list", "--device", "cpu", "--max-model-len", 2048, env=env)["models"]
    assert not row["fits"] and "1024" in row["reason"]

    hub.older[COMMIT], hub.commit = read_folder(hub.folder), NEWER
    tiny.write(hub.folder, seed=1)
    hub.requests.clear()
    assert report("pull", MODEL, env=env)["commit"] == NEWER and hub.downloaded() == ["model.safetensors"]
    old = f"{MODEL}@{COMMIT[:7]}"
    assert names(env) == [MODEL, old]

    before = read_folder(cache)
    plan = report("rm", old, "--dry-run", env=env)
    assert (plan["bytes"], plan["deleted"]) == (size, False) and read_folder(cache) == before
    assert all(path in run("rm", old, "--dry-run", env=env).stdout for path in plan["paths"])
    assert report("rm", old, env=env) == plan | {"deleted": True}
    scanned = scan_cache_dir(cache)
    [[revision]] = (repository.revisions for repository in scanned.repos)
    assert not scanned.warnings and (revision.commit_hash, revision.refs) == (NEWER, {"main"})
    assert read_folder(revision.snapshot_path) == read_folder(hub.folder)

    neighbour = shutil.copytree(cache / "models--someone--model", cache / "models--someone--model-2", symlinks=True)
    kept = read_folder(neighbour)
    for name in (str(neighbour), "someone/..", "../hub", "someone/absent", f"{MODEL}:Q8_0", f"{MODEL}@v9"):
        run("rm", name, env=env).assert_mistake(name)
    assert "Deleted" in run("rm", MODEL, env=env).stdout
    assert names(env) == [f"{MODEL}-2"] and read_folder(neighbour) == kept


def test_a_revision_leaves_the_main_branch_alone_and_is_served_by_its_name(hub, env, tmp_path):
    hub.older[NEWER] = read_folder(tiny.write(tmp_path / "other", seed=1))
    report("pull", MODEL, env=env)
    name = report("pull", MODEL, "--revision", NEWER, env=env)["name"]
    assert names(env) == [MODEL, name] and report("list", env=env)["models"][0]["commit"] == COMMIT
    with serve(model=name, env=env) as server:
        assert server.health()["model"] == name
    run("pull", MODEL, "--revision", "absent", env=env).assert_mistake("absent")
    run("pull", MODEL, "--revision", "../x", env=env).assert_mistake("not a branch")
    run("pull", "./folder", env=env).assert_mistake("not a hub id")
    run("pull", MODEL, env=env | {"HF_HUB_OFFLINE": "1"}).assert_mistake("HF_HUB_OFFLINE")


def test_one_quantization_is_deleted_and_the_other_stays(env, tmp_path):
    repository = tmp_path / "home/hub/models--someone--model"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for tag in ("Q4_K_M", "Q8_0"):
        (repository / f"blobs/{tag}").write_text(tag)
        (repository / f"snapshots/{COMMIT}/m-{tag}.gguf").symlink_to(f"../../blobs/{tag}")
    assert names(env) == [f"{MODEL}:Q4_K_M", f"{MODEL}:Q8_0"]
    assert report("rm", f"{MODEL}:q8_0", env=env)["bytes"] == 4
    assert set(read_folder(repository)) == {"refs/main", "blobs/Q4_K_M", f"snapshots/{COMMIT}/m-Q4_K_M.gguf"}


def test_the_library_is_offered_as_it_changes_and_a_request_downloads_nothing(hub, env, tmp_path):
    folder = tmp_path / "models"
    for path in ("one/twin", "two/twin", "encoder"):
        tiny.write(folder / path)
    tiny.configure(folder / "encoder", model_type="t5")
    assert names(env, "--models-dir", folder) == ["encoder", "twin", "two/twin"]
    with serve("--library", "--models-dir", folder, env=env, expect=None) as server:

        def offered():
            return [model["id"] for model in server.get("/v1/models").json()["data"]]

        def status(name):
            return server.post("/v1/completions", {"model": name, "prompt": [5], "max_tokens": 1}).status

        server.wait_for_health(lambda health: health["status"] == "ok", "the server")
        assert offered() == ["twin", "two/twin"] and not server.children("worker")
        assert (status("two/twin"), status(MODEL), hub.requests) == (200, 404, [])
        report("pull", MODEL, env=env)
        hub.requests.clear()
        assert status(MODEL) == 200 and not hub.requests
        shutil.rmtree(folder / "one")
        assert MODEL in offered() and "two/twin" in offered()


def test_a_further_named_model_is_downloaded_at_the_start(hub, env, tmp_path):
    with serve("--model", MODEL, model=tiny.write(tmp_path / "first"), env=env) as server:
        server.wait_for_health(lambda health: hub.downloads("model.safetensors"), "the download")
        server.wait_for_health(lambda health: health["models"][1]["status"] == "ok", "its end")
        assert server.post("/v1/completions", {"model": MODEL, "prompt": [5], "max_tokens": 1}).status == 200
