"""The Dockerfiles, the Compose files and the alert rules. tests/manual/check_images.py builds the images."""

import contextlib
import json
import re
import subprocess
import tomllib
from urllib.parse import urlsplit

import pytest
import yaml

import programs
import tiny
from containers import CHART, DEPLOY, Container, image_variables
from harness import ROOT, TIMEOUT, free_port, wait_until
from operations import Relay

FLAVORS = ["cpu", "cuda", "rocm"]
SHELL = {"SPILLWAY_CLUSTER_TOKEN": "a-token-that-is-long-enough", "SPILLWAY_MODEL": "/cache/tiny", "RENDER_GID": "110"}


def run(program, *arguments, env=None):
    return subprocess.run([programs.find(program), *arguments], env=env, capture_output=True, text=True)


def compose(flavor, env):
    files = ["compose"] + [flavor] * (flavor != "cpu")
    return run(
        "docker-compose", *(f"--file={DEPLOY}/compose/{f}.yaml" for f in files), "config", "--format=json", env=env
    )


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("cache") / "tiny").parent


def test_hadolint_finds_nothing():
    done = run("hadolint", "--failure-threshold=style", *(DEPLOY / f"docker/Dockerfile.{flavor}" for flavor in FLAVORS))
    assert done.returncode == 0, done.stdout


def test_versions_agree():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    files = [*DEPLOY.glob("docker/*"), *DEPLOY.glob("compose/*"), ROOT / "docs/deploy.md"]
    assert {tag for file in files for tag in re.findall(r"spillway:([\d.]+)-", file.read_text())} == {version}
    # The image has the compiler that the kernels are tested with.
    (nvrtc,) = re.findall(r"nvidia-cuda-nvrtc\S+", (ROOT / "tests/requirements.txt").read_text())
    assert nvrtc in (DEPLOY / "docker/Dockerfile.cuda").read_text()


def image(flavor, cache, env):
    text = (DEPLOY / f"docker/Dockerfile.{flavor}").read_text()
    command = [*json.loads(re.findall(r"^CMD (.*)", text, re.MULTILINE)[-1]), "--port=1919", "--model=/cache/tiny"]
    return Container(flavor, command, env, {"/cache": cache}, {})


def service(description, cache, scheduler):
    """A variable with no value is removed, even if the image sets it."""
    env = {name: value for name, value in description["environment"].items() if value is not None}
    assert not (description["environment"].keys() - env.keys()) & image_variables(description["image"]).keys()
    return Container(
        description["image"], description["command"], env, {"/cache": cache}, {"scheduler:1920": scheduler}
    )


def assert_asks_for_a_key(container):
    with container:
        assert container.process.wait(TIMEOUT) == 2 and "needs an API key; set SPILLWAY_API_KEY" in container.log()


@pytest.mark.parametrize(
    ("flavor", "env", "status", "anonymous"),
    [
        ("cpu", {"SPILLWAY_API_KEY": "key"}, "ok", 401),
        ("cpu", {"SPILLWAY_ALLOW_ANONYMOUS": "true"}, "ok", 200),
        ("rocm", {"SPILLWAY_API_KEY": "key"}, "unavailable", 401),
    ],
)
def test_an_images_own_command_serves_or_says_why_not(cache, flavor, env, status, anonymous):
    with image(flavor, cache, env) as container:
        wait_until(lambda: container.request(1919, "/health").json()["status"] == status, status)
        assert container.request(1919, "/v1/models").status == anonymous


@pytest.mark.parametrize("flavor", FLAVORS)
def test_an_image_does_not_serve_without_a_key(cache, flavor):
    assert_asks_for_a_key(image(flavor, cache, {}))


def test_compose_does_not_serve_without_a_key_unless_told_to(cache):
    def gateway(env):
        description = json.loads(compose("cpu", SHELL | env).stdout)["services"]["gateway"]
        return service(description, cache, f"127.0.0.1:{free_port()}")

    assert_asks_for_a_key(gateway({}))
    with gateway({"SPILLWAY_ALLOW_ANONYMOUS": "true"}) as container:
        assert container.request(1919, "/metrics").status == 200


@pytest.mark.parametrize("flavor", FLAVORS)
def test_each_compose_file_builds_its_own_image_for_a_user_who_is_not_root(flavor):
    services = json.loads(compose(flavor, SHELL).stdout)["services"]
    builds = [(service["image"], service["build"]) for service in services.values() if "build" in service]
    # Two builds of one tag race, and a pull would fetch a stranger's image of that name.
    assert sorted(tag for tag, _ in builds) == sorted({service["image"] for service in services.values()})
    assert {service["pull_policy"] for service in services.values()} == {"never"}
    worker = services["worker"]
    build = dict(builds)[worker["image"]]
    dockerfile = ROOT / build["dockerfile"]
    assert build["context"] == str(ROOT) and worker["image"].endswith(flavor) and dockerfile.suffix == f".{flavor}"
    stage = dockerfile.read_text().split("\nFROM ")[-1]
    assert "\nUSER 10001:10001\n" in stage and f'"--device={worker["environment"]["SPILLWAY_DEVICE"]}"' in stage


def test_compose_asks_for_a_token():
    done = compose("cpu", {})
    assert done.returncode != 0 and "SPILLWAY_CLUSTER_TOKEN" in done.stderr


def test_the_compose_services_become_healthy_and_serve(cache):
    services = json.loads(compose("cpu", SHELL | {"SPILLWAY_API_KEY": "key"}).stdout)["services"]
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(Relay()))

        def start(name):
            return stack.enter_context(service(services[name], cache, relay.address))

        containers = {"scheduler": start("scheduler")}
        relay.ports = [containers["scheduler"].ports[1920]]
        containers |= {name: start(name) for name in ("worker", "gateway")}
        for name, container in containers.items():
            url = urlsplit(services[name]["healthcheck"]["test"][-1])
            wait_until(lambda c=container, url=url: c.request(url.port, url.path).status == 200, f"the {name}'s health")

        port, body = services["gateway"]["ports"][0]["target"], '{"prompt": "t5", "max_tokens": 3, "ignore_eos": true}'
        replies = [containers["gateway"].request(port, "/v1/completions", body, key) for key in ("key", "")]
        assert replies[0].json()["usage"]["completion_tokens"] == 3 and replies[1].status == 401


def test_the_alerts_fire_when_they_should_and_only_then():
    rules, cases = CHART / "monitoring/alerts.yaml", ROOT / "tests/e2e/deploy/alerts.yaml"
    for done in (run("promtool", "check", "rules", "--lint-fatal", rules), run("promtool", "test", "rules", cases)):
        assert done.returncode == 0, done.stdout + done.stderr
    assert {*re.findall(r"alert: (\w+)", rules.read_text())} == {*re.findall(r'alertname="(\w+)"', cases.read_text())}
