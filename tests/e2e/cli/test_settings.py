"""No flag or variable is dropped without a word, and no slip leaves a server open."""

import re

import pytest

import tiny
from harness import ROOT, Server, free_port, run, serve

SECRET = "open-sesame"
# As a kubelet sets them for the Services `spillway`, `spillway-metrics` and `spillway-gateway`.
SERVICE_LINKS = {
    f"{service}_{name}": value
    for service in ("SPILLWAY", "SPILLWAY_METRICS", "SPILLWAY_GATEWAY")
    for name, value in {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": "1919",
        "SERVICE_PORT_HTTP": "1919",
        "PORT": "tcp://127.0.0.1:1919",
        "PORT_1919_TCP": "tcp://127.0.0.1:1919",
        "PORT_1919_TCP_PROTO": "tcp",
        "PORT_1919_TCP_PORT": "1919",
        "PORT_1919_TCP_ADDR": "127.0.0.1",
    }.items()
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("serve --model a/x/m --model b/x/m", ["two models are named m", "--config"]),
        ("worker --model A --model B", ["--model", "more than once"]),
        ("convert --model A --model B --format f16 --dry-run", ["--model", "more than once"]),
        ("serve -hfv X", ["-hfv", "--model"]),
        ("worker -hfr=X", ["-hfr", "--model"]),
        ("chat -hf X", ["-hf", "--model"]),
        ("-hf X", ["-hf"]),
        ("serve -host 127.0.0.1", ["-host", "two dashes"]),
        ("serve -h 127.0.0.1", ["-h", "--host"]),
        ("-Vx", ["-Vx"]),
        ("serve --shell-mode ./model", ["./model"]),
    ],
)
def test_a_flag_that_would_be_lost_is_refused(command, words):
    run(*command.split()).assert_mistake(*words)


@pytest.mark.parametrize("command", ["-h", "-h serve", "serve -h", "serve -h --port 1", "serve --help", "-V"])
def test_help_that_is_asked_for_is_given(command):
    done = run(*command.split(), env={"SPILLWAY_API_KEYS": SECRET})
    assert done.returncode == 0 and "spillway" in done.stdout


@pytest.mark.parametrize("command", ["serve", "gateway"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SPILLWAY_API_KEYS", SECRET),
        ("SPILWAY_API_KEY", SECRET),
        ("spillway_api_key", SECRET),
        ("SPILLWAY_API_KEY", ""),
        ("SPILLWAY_API_KEY", f"{SECRET}, "),
        ("VLLM_API_KEY", SECRET),
        ("LLAMA_API_KEY", SECRET),
    ],
)
def test_a_key_that_would_be_lost_opens_no_server(command, name, value):
    done = run(command, "--port", 0, env={name: value})
    done.assert_mistake(name, "SPILLWAY_API_KEY")
    assert SECRET not in done.stderr


@pytest.mark.parametrize("keys", [["first", SECRET], [f"-h{SECRET}"]])
def test_a_key_that_is_taken_for_another_argument_is_not_shown(keys):
    done = run("serve", "--api-key", *keys)
    done.assert_mistake()
    assert SECRET not in done.stderr


def test_freetokens_key_opens_no_server_where_it_is_not_used():
    run("gateway", "--port", 0, env={"FREETOKEN_API_KEY": SECRET}).assert_mistake("FREETOKEN_API_KEY")
    run("serve", "--port", 0, env={"FREETOKEN_API_KEY": " "}).assert_mistake("FREETOKEN_API_KEY", "empty")


@pytest.mark.parametrize(
    ("flags", "env", "statuses"),
    [
        ([], {"OPENAI_API_KEY": SECRET, "ANTHROPIC_API_KEY": SECRET, "VLLM_API_KEY": ""}, [200, 200]),
        (["--allow-anonymous"], {"VLLM_API_KEY": SECRET}, [200, 200]),
        ([], {"VLLM_API_KEY": "another", "SPILLWAY_API_KEY": f"\ufeff{SECRET}\r\n"}, [401, 200]),
        (["--allow-anonymous"], {"SPILLWAY_API_KEY": SECRET}, [401, 200]),
    ],
)
def test_a_key_or_its_absence_may_be_meant(flags, env, statuses):
    with Server("--scheduler", f"127.0.0.1:{free_port()}", *flags, role="gateway", env=env) as gateway:
        gateway.wait_for_health(bool, "the gateway")
        assert [gateway.get("/metrics", {"x-api-key": key}).status for key in (None, SECRET)] == statuses


def test_a_later_flag_wins_with_a_word_and_others_variables_stop_nothing(model):
    flags = ["--served-model-name", "first", "--served-model-name", "second", "--model", model]
    flags += ["--cluster-token", SECRET * 2, "--cluster-token", SECRET * 3, "--api-key", "a", "--api-key", "b"]
    env = SERVICE_LINKS | {"SPILLWAY_BIN": "x", "SPILLWAY_URL": "x", "SPILLWAY_FORMAT": "x", "LLAMA_API_KEY": "c"}
    with serve(*flags, model=model, env=env, expect="ok") as server:
        for key in "ab":
            listed = server.get("/v1/models", {"Authorization": f"Bearer {key}"}).json()["data"]
            assert [entry["id"] for entry in listed] == ["second"]
        assert re.findall(r"--(\S+) is given more than once", server.log()) == ["served-model-name", "cluster-token"]
        assert SECRET not in server.log()


def test_a_command_that_ends_says_so_too(model):
    done = run("convert", "--model", model, "--dry-run", "--format", "f16", "--format", "bf16")
    assert done.returncode == 0 and "--format is given more than once" in done.stderr


def test_every_variable_that_the_project_reads_or_documents_is_known():
    patterns = ["docs/*.md", "README.md", "deploy/**/*.*", "tests/*/*.py", ".github/**/*.yml"]
    files = [file for pattern in patterns for file in ROOT.glob(pattern) if file.suffix != ".pyc"]
    names = {name for file in files for name in re.findall(r"\bSPILLWAY_[A-Z_]*[A-Z]\b", file.read_text())}
    sources = (file for crate in ("src", "kernels", "worker") for file in (ROOT / crate).rglob("*.rs"))
    names |= {
        name for file in sources for name in re.findall(r'= "(SPILLWAY_\w+)";', file.read_text()) if name[-1] != "_"
    }
    assert {"SPILLWAY_BIN", "SPILLWAY_NVRTC", "SPILLWAY_PARENT_PIPE"} <= names
    # Variables are checked before repeats. The values of those that this command reads would be parsed first.
    own = set(re.findall(r"SPILLWAY_\w+", run("convert", "--help").stdout))
    done = run("convert", "--model=A", "--model=B", "--format=f16", "--dry-run", env=dict.fromkeys(names - own, "1"))
    done.assert_mistake("more than once")
