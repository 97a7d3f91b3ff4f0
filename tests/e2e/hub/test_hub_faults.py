"""A download survives a faulty hub, network or disk, and nothing unverified is kept or served."""

import json
import os
import shutil
import signal
import struct
from itertools import pairwise

import pytest
from huggingface_hub import constants, scan_cache_dir, snapshot_download
from huggingface_hub.utils import WeakFileLock

import tiny
from harness import Process, Server, free_port, run, serve, wait_until
from mock_hub import COMMIT, LISTING, MODEL, PAGE, Cut, Flip, Hub, Status, read_folder

WEIGHTS, TEMPLATE, SETTINGS = "model.safetensors", "chat_template.jinja", "generation_config.json"
TOKEN = "hf_sesame"


class Machine:
    """A hub cache, and commands that use it."""

    def __init__(self, hub, home):
        self.hub, self.home, self.outputs = hub, home, 0
        self.repository = home / "hub/models--someone--model"
        self.snapshot = self.repository / "snapshots" / COMMIT

    def env(self, **changes):
        return self.hub.variables(self.home) | changes

    def command(self):
        """The lightest one that downloads."""
        self.outputs += 1
        out = self.home / f"out-{self.outputs}"
        return "convert", "--model", MODEL, "--format", "bf16", "--no-verify", "--out", out

    def attempt(self, **env):
        return run(*self.command(), env=self.env(**env))

    def download(self, **env):
        """Checks that the cache then holds the hub's files and nothing unfinished, and returns the log."""
        done = self.attempt(**env)
        assert done.returncode == 0, done.stderr
        self.assert_complete()
        return done.stderr

    def assert_complete(self):
        assert read_folder(self.snapshot) == self.hub.tree(COMMIT)
        assert not list(self.repository.glob("blobs/*.incomplete")) and not list(self.repository.glob(".outline*"))
        assert not any(self.hub.faults.values())

    def blob(self, name, suffix=""):
        return self.repository / "blobs" / (self.hub.etag(name, self.hub.files[name]) + suffix)

    def forget_manifest(self):
        """Leaves the cache as earlier versions do, with no list of the commit's files."""
        shutil.rmtree(self.repository / "spillway")

    def fill_with_python(self, **options):
        endpoint = f"http://127.0.0.1:{self.hub.port}"
        return snapshot_download(MODEL, cache_dir=self.home / "hub", endpoint=endpoint, token=False, **options)


@pytest.fixture
def hub(tmp_path):
    template = b"{% for message in messages %}t7 {{ message.content }} {% endfor %}t9"
    with Hub(read_folder(tiny.write(tmp_path / "original")) | {TEMPLATE: template, SETTINGS: b'{"top_k": 5}'}) as hub:
        yield hub


@pytest.fixture
def machine(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    return Machine(hub, tmp_path / "home")


def starts(hub):
    return [request.start for request in hub.downloads(WEIGHTS)]


def wait_for_reason(server, *words):
    def says(health):
        return health["status"] == "unavailable" and all(word in health["reason"] for word in words)

    health = server.wait_for_health(says, f"a reason with {words}")
    assert server.get("/readyz").status == 503
    return health


def test_a_rate_limit_page_never_becomes_the_template(hub, machine):
    hub.fail(TEMPLATE, Status(429, {"Retry-After": 2}))
    with serve(model=MODEL, env=machine.env(), expect="ok") as server:
        body = {"messages": [{"role": "user", "content": "t2 t3 t4"}], "max_tokens": 1}
        assert server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens"] == 5
    machine.assert_complete()
    limited, repeated = hub.downloads(TEMPLATE)
    assert repeated.time - limited.time >= 2


@pytest.mark.parametrize("fault", [Status(503), Status(403), Status(200), Status(206), Flip()], ids=repr)
def test_what_is_not_the_file_is_fetched_again_by_a_fresh_link(hub, machine, fault):
    hub.fail(WEIGHTS, fault)
    hub.fail("config.json", fault)
    assert "signature" not in machine.download()
    assert len({request.link for request in hub.downloads(WEIGHTS)}) == 2


def test_rate_limits_on_metadata_are_waited_out(hub, machine):
    hub.fail(LISTING, Status(429, {"Retry-After": 2}))
    hub.fail(WEIGHTS, Status(429, {"RateLimit": '"resolvers";r=0;t=2'}), on="HEAD")
    machine.download()
    for name in (LISTING, WEIGHTS):
        limited, repeated, *_ = (request for request in hub.requests if request.name == name)
        assert repeated.time - limited.time >= 2


@pytest.mark.parametrize(("stalls", "has_ranges"), [(False, True), (True, True), (False, False)])
def test_a_cut_or_stalled_download_resumes(hub, machine, stalls, has_ranges):
    hub.has_ranges = has_ranges
    hub.fail(WEIGHTS, Cut(0.8, stalls))
    machine.download(HF_HUB_DOWNLOAD_TIMEOUT="2")
    assert starts(hub) == [0, int(0.8 * len(hub.files[WEIGHTS]))]


def test_a_connection_that_keeps_breaking_is_tried_while_it_advances(hub, machine):
    hub.fail(WEIGHTS, *[Cut(0.2)] * 6)
    machine.download()
    assert len(starts(hub)) == 7 and all(before < after for before, after in pairwise(starts(hub)))


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_killed_download_is_no_model_and_the_next_run_resumes_it(hub, machine, spoiled):
    hub.fail(WEIGHTS, Cut(0.8, stalls=True))
    partial, reached = machine.blob(WEIGHTS, ".incomplete"), int(0.8 * len(hub.files[WEIGHTS]))
    with Process(*machine.command(), env=machine.env()) as process:
        wait_until(lambda: partial.exists() and partial.stat().st_size == reached, "the download to stall")
        process.stop(signal.SIGKILL)
    machine.attempt(HF_HUB_OFFLINE="1").assert_mistake("not complete", "HF_HUB_OFFLINE")
    if spoiled:
        partial.write_bytes(PAGE.ljust(reached))
    machine.download()
    assert starts(hub) == [0, reached] + [0] * spoiled


@pytest.mark.parametrize("disabled", ["1", None])
def test_a_mirror_needs_no_xet_and_may_have_a_path_and_etags_of_its_own(hub, machine, disabled):
    hub.prefix, hub.etags = "/repository/hf", {"config.json": "5f3a-1c"}
    machine.download(HF_HUB_DISABLE_XET=disabled)
    assert all(request.name for request in hub.requests)


@pytest.mark.parametrize("stored", [False, True])
def test_a_token_with_a_line_end_works_and_reaches_only_the_hub(hub, machine, stored):
    # A hub of its own, since a request of the refused command may be recorded after that has ended.
    with Hub(hub.files) as gated:
        gated.token = hub.token = TOKEN
        Machine(gated, machine.home).attempt().assert_mistake("gated", "HF_TOKEN")
    if stored:
        (machine.home / "token").parent.mkdir(exist_ok=True)
        (machine.home / "token").write_text(f"\ufeff{TOKEN}\r\n")
    hub.fail(WEIGHTS, Status(403, {"X-Error-Message": TOKEN}))
    assert TOKEN not in machine.download(HF_TOKEN=None if stored else f"{TOKEN}\n", SPILLWAY_LOG_LEVEL="trace")
    assert {(it.on_cdn, it.authorization) for it in hub.requests} == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_a_token_that_fits_no_header_is_not_quoted(machine):
    refused = machine.attempt(HF_TOKEN=f"{TOKEN}\x01")
    refused.assert_mistake("HF_TOKEN")
    assert TOKEN not in refused.stderr


def test_no_name_from_the_hub_leaves_the_cache(hub, machine, tmp_path):
    hub.etags = {"config.json": "../../../../escaped"}
    machine.attempt().assert_mistake("ETag")
    hub.etags, hub.commit = {}, "../../../../escaped"
    machine.attempt().assert_mistake("commit")
    hub.commit, weights = COMMIT, hub.files.pop(WEIGHTS)
    for shard in ("../../../../../escaped.safetensors", f"{tmp_path}/escaped.safetensors"):
        hub.files |= {shard: weights, f"{WEIGHTS}.index.json": json.dumps({"weight_map": {"a": shard}}).encode()}
        machine.attempt().assert_mistake("outside the model's folder")
        run("inspect", MODEL, env=machine.env(TMPDIR=str(machine.home))).assert_mistake("outside the model's folder")
        shutil.rmtree(machine.repository)
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("name", [TEMPLATE, "config.json", WEIGHTS])
def test_a_bad_cached_file_is_refused_offline_and_fetched_again_from_its_commit(hub, machine, name, has_links):
    links = {"HF_HUB_DISABLE_SYMLINKS": None if has_links else "1"}
    machine.download(**links)
    assert (machine.snapshot / name).is_symlink() == has_links
    bad = hub.files[name][:-1] if name == WEIGHTS else b"Too Many Requests"
    machine.blob(name).write_bytes(bad)
    machine.attempt(HF_HUB_OFFLINE="1").assert_mistake(name, "damaged")
    run("inspect", MODEL, env=machine.env()).assert_mistake(name, "damaged")
    run("inspect", machine.snapshot).assert_mistake(name)

    hub.older[COMMIT], hub.commit, hub.requests = hub.files, "1" * 40, []
    assert name in machine.download(**links)
    assert hub.downloaded() == [name] and machine.blob(name, ".rejected").read_bytes() == bad
    assert (machine.repository / "refs/main").read_text() == COMMIT


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("name", [TEMPLATE, SETTINGS])
@pytest.mark.parametrize("fault", ["link gone", "blob gone", "replaced"])
def test_a_small_file_that_is_gone_or_replaced_is_fetched_again(hub, machine, fault, name, is_recorded):
    machine.download()
    (machine.blob(name) if fault == "blob gone" else machine.snapshot / name).unlink()
    if fault == "replaced":
        (machine.snapshot / name).write_bytes(b"{}".ljust(len(hub.files[name])))
    if is_recorded:
        machine.attempt(HF_HUB_OFFLINE="1").assert_mistake(name, "damaged" if fault == "replaced" else "missing")
        run("inspect", machine.snapshot).assert_mistake(name)
    else:
        machine.forget_manifest()
    hub.requests = []
    machine.download()
    assert hub.downloaded() == [name] * (fault == "blob gone")


@pytest.mark.parametrize("is_gated", [False, True])
def test_an_adapter_that_an_earlier_version_left_out_is_found(hub, machine, is_gated):
    machine.download()
    machine.forget_manifest()
    hub.files["adapter_config.json"], hub.token = b"{}", TOKEN if is_gated else None
    machine.attempt().assert_mistake("adapter_config.json")


def test_a_whole_cache_with_no_manifest_serves_whatever_the_hub_says_and_asks_until_it_answers(hub, machine):
    machine.download()
    machine.forget_manifest()
    hub.requests = []
    machine.download(HF_HUB_OFFLINE="1")
    for fault in (Status(429, {"Retry-After": 600}), Status(404)):
        hub.fail(LISTING, fault)
        machine.download()
    assert [request.name for request in hub.requests] == [LISTING] * 2
    machine.download(HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert hub.downloaded() == []
    hub.requests = []
    machine.download()
    assert hub.requests == []


def test_deleted_weights_are_named_and_come_from_their_commit_while_the_hub_has_it(hub, machine):
    machine.download()
    hub.older[COMMIT], hub.commit = hub.files, "1" * 40
    (machine.snapshot / WEIGHTS).unlink()
    machine.attempt(HF_HUB_OFFLINE="1").assert_mistake(f"{WEIGHTS} is missing")
    run("inspect", machine.snapshot).assert_mistake(f"{WEIGHTS}: the file is missing")
    machine.download()

    (machine.snapshot / WEIGHTS).unlink()
    hub.older.clear()
    done = machine.attempt()
    assert done.returncode == 0 and f"dropped commit {COMMIT}" in done.stderr
    machine.forget_manifest()
    (machine.snapshot.with_name(hub.commit) / WEIGHTS).unlink()
    machine.attempt(HF_HUB_OFFLINE="1").assert_mistake(f"lacks {WEIGHTS}")


@pytest.mark.parametrize("code", ["RevisionNotFound", "RepoNotFound"])
def test_a_commit_that_is_dropped_during_its_download_is_no_missing_model(hub, machine, code):
    hub.fail(WEIGHTS, *[Status(404, {"X-Error-Code": code})] * 2, on="HEAD")
    machine.attempt().assert_mistake("dropped the commit")
    with serve(model=MODEL, env=machine.env(), expect=None) as server:
        server.wait_for_health(lambda health: health["status"] == "ok", "the next try")
    machine.assert_complete()


def test_a_wrong_byte_in_a_header_is_read_again(hub, machine):
    hub.fail(WEIGHTS, Flip(), on="range")
    machine.download()
    shutil.rmtree(machine.repository)
    hub.fail(WEIGHTS, *[Flip()] * 6, on="range")
    with serve(model=MODEL, env=machine.env(), expect=None) as server:
        server.wait_for_health(lambda health: health["status"] == "ok", "sound headers")
        assert "its headers show" in server.log()


@pytest.mark.parametrize("earlier_failures", [0, 6])
def test_a_long_pause_is_named_and_ends_when_another_tool_fills_the_cache(hub, machine, earlier_failures):
    hub.fail(LISTING, *[Status(503, {"Retry-After": 0})] * earlier_failures, Status(429, {"Retry-After": 599}))
    with serve(model=MODEL, env=machine.env(), expect=None) as server:
        words = "429 Too Many Requests, and asks for a pause of 600 s"
        server.wait_for_health(lambda health: words in (health["reason"] or ""), words)
        machine.fill_with_python()
        hub.requests = []
        server.wait_for_health(lambda health: health["status"] == "ok", "the cache to be looked at")
    assert hub.requests == []


def test_a_truncated_copy_that_has_no_blob_is_found_by_its_header(hub, machine):
    machine.download(HF_HUB_DISABLE_SYMLINKS="1")
    shutil.rmtree(machine.repository / "blobs")
    machine.download(HF_HUB_OFFLINE="1")
    (machine.snapshot / WEIGHTS).write_bytes(hub.files[WEIGHTS][:-1])
    machine.attempt(HF_HUB_OFFLINE="1").assert_mistake(WEIGHTS, "truncated")
    machine.download()


def test_an_offline_server_serves_no_bad_file_and_starts_once_it_is_mended(hub, machine):
    machine.fill_with_python()
    machine.blob(TEMPLATE).write_bytes(b"Too Many Requests")
    with serve(model=MODEL, env=machine.env(HF_HUB_OFFLINE="1"), expect=None) as server:
        assert "--force-download" in wait_for_reason(server, TEMPLATE, "damaged")["remedy"]
        machine.fill_with_python(force_download=True)
        assert server.wait_loaded()["status"] == "ok"


def test_a_large_file_is_hashed_once_and_again_when_it_changes(hub, machine):
    weights = hub.files[WEIGHTS]
    (length,) = struct.unpack("<Q", weights[:8])
    header, data, extra = json.loads(weights[8 : 8 + length]), weights[8 + length :], 65 << 20
    header["visual.weight"] = {"dtype": "U8", "shape": [extra], "data_offsets": [len(data), len(data) + extra]}
    text = json.dumps(header).encode()
    hub.files[WEIGHTS] = struct.pack("<Q", len(text)) + text + data + bytes(extra)
    machine.fill_with_python()
    hub.requests = []
    assert ["verifying" in machine.download() for _ in range(2)] == [True, False] and hub.requests == []
    with machine.blob(WEIGHTS).open("r+b") as blob:
        blob.seek(-1, os.SEEK_END)
        blob.write(b"!")
    assert f"{WEIGHTS} is damaged" in machine.attempt(HF_HUB_OFFLINE="1").stderr
    machine.download()
    assert hub.downloaded() == [WEIGHTS] and "verifying" not in machine.download()


def test_a_template_that_python_left_out_is_fetched(hub, machine):
    machine.fill_with_python(ignore_patterns="*.jinja")
    machine.attempt(HF_HUB_OFFLINE="1").assert_mistake(TEMPLATE, "missing")
    hub.requests = []
    machine.download()
    assert hub.downloaded() == [TEMPLATE]


def test_python_uses_the_cache_as_its_own(hub, machine):
    machine.download()
    hub.requests = []
    assert machine.fill_with_python() == machine.fill_with_python(local_files_only=True) == str(machine.snapshot)
    assert hub.downloaded() == []
    scanned = scan_cache_dir(machine.home / "hub")
    assert scanned.warnings == [] and scanned.size_on_disk == sum(map(len, hub.files.values()))


def test_two_downloads_wait_for_pythons_lock_and_fetch_each_file_once(hub, machine):
    lock = machine.home / "hub/.locks" / machine.repository.name / machine.blob(WEIGHTS, ".lock").name
    lock.parent.mkdir(parents=True)
    with (
        WeakFileLock(lock) as held,
        Process(*machine.command(), env=machine.env()) as first,
        Process(*machine.command(), env=machine.env()) as second,
    ):
        waiting = f"waiting for another download of {WEIGHTS}"
        wait_until(lambda: waiting in first.log() and waiting in second.log(), "both to wait")
        assert not hub.downloads(WEIGHTS)
        held.release()
        assert (first.process.wait(), second.process.wait()) == (0, 0)
    machine.assert_complete()
    assert hub.downloaded() == sorted(hub.files)


def test_a_server_outlasts_a_full_disk(hub, machine):
    partial = machine.blob(WEIGHTS, ".incomplete")
    partial.parent.mkdir(parents=True)
    partial.symlink_to("/dev/full")
    with serve(model=MODEL, env=machine.env(), expect=None) as server:
        assert "free some space" in wait_for_reason(server, WEIGHTS, "No space left")["remedy"]
        assert not (machine.snapshot / WEIGHTS).exists()
        partial.unlink()
        assert server.wait_loaded()["status"] == "ok"
    machine.assert_complete()
    assert len(hub.downloads("tokenizer.json")) == 1


def test_a_lone_worker_outlasts_the_hub(hub, machine):
    hub.fail(LISTING, *[Status(503, {"Retry-After": 0})] * 1000)
    port = free_port()
    scheduler = ("--scheduler", f"127.0.0.1:{port}")
    with (
        Process("scheduler", "--port", port),
        Process("worker", *scheduler, "--device", "cpu", "--model", MODEL, env=machine.env()),
        Server(*scheduler, role="gateway") as gateway,
    ):
        wait_until(lambda: len(hub.requests) > 6, "a second round of tries")
        assert "HF_ENDPOINT" in wait_for_reason(gateway, MODEL, "503")["remedy"]
        hub.faults.clear()
        assert gateway.wait_loaded()["status"] == "ok"


@pytest.mark.parametrize("name", ["", WEIGHTS, TEMPLATE])
def test_a_worker_that_restarts_after_a_deletion_stays_up_and_names_what_is_gone(machine, name):
    with serve(model=MODEL, env=machine.env(), expect="ok") as server:
        if name:
            (machine.snapshot / name).unlink()
        else:
            shutil.rmtree(machine.repository)
        server.children("worker")[0].kill()
        wait_for_reason(server, str(machine.snapshot / name))
