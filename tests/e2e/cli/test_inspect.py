"""`spillway inspect`: its figures against the files' own, and its plan against a worker's."""

import json
import math
import re
import shutil
from collections import Counter

import pytest
from safetensors import safe_open

import checkpoints
from harness import run, serve

GIB = 1 << 30
# The first that matches a tensor's name gives its class.
CLASSES = {
    "norms and biases": "norm|conv1d|A_log|bias",
    "embedding": "embed_tokens",
    "head": "lm_head",
    "attention": "self_attn",
    "linear attention": "linear_attn",
    "routers": r"mlp\.gate\.|shared_expert_gate",
    "shared experts": "shared_expert",
    "routed experts": "experts",
}
FORMATS = {"BF16": "bf16", "F8_E4M3": "fp8-block"}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("我的 模型 ")
    checkpoints.build("qwen3.6-moe-fp8", folder)
    return folder


def inspect(*arguments):
    result = run("inspect", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_classes_add_up_to_what_the_files_hold(hybrid):
    wanted = Counter()
    for path in hybrid.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in (name for name in file.keys() if not re.search("visual|mtp|scale_inv", name)):  # noqa: SIM118
                tensor = file.get_slice(name)
                kind = next(kind for kind, pattern in CLASSES.items() if re.search(pattern, name))
                held = "f32" if kind == "norms and biases" else FORMATS[tensor.get_dtype()]
                wanted[kind, held] += math.prod(tensor.get_shape())
    report = inspect(hybrid)
    assert {(line["class"], line["format"]): line["parameters"] for line in report["tensors"]} == wanted
    facts = [report[key] for key in ("architecture", "layers", "experts", "experts_per_token", "max_context", "chat")]
    assert facts == ["qwen3_5_moe", 4, 8, 3, 512, True]
    assert all(words in run("inspect", hybrid).stdout for words in ("qwen3_5_moe", "routed experts", "It fits"))


def test_the_plan_is_the_one_that_a_worker_makes(hybrid):
    flags = ("--device", "cpu", "--max-running-requests", 3)
    with serve(*flags, model=hybrid) as server:
        (worker,) = server.health()["workers"]
    plan = inspect(hybrid, *flags)["plan"]
    assert plan["memory_plan"] == worker["memory_plan"]
    assert plan["max_model_len"] == worker["capacity"]["max_model_len"]


def test_other_machines_are_planned_for_with_no_gpu(granite):
    def on(vram, ram):
        return inspect(granite, "--vram", vram, "--ram", ram)

    large, small, cramped = on("16GiB", "64GiB"), on("2GiB", "8GiB"), on("256MiB", "128MiB")
    assert large["bytes"] == pytest.approx(sum(f.stat().st_size for f in granite.glob("*.safetensors")), rel=1e-3)
    experts = 24 * 32 * 3 * 1024 * 512 * 2
    for plan, strategy, vram, place in ((large["plan"], "resident", 16, "gpu"), (small["plan"], "hybrid", 2, "host")):
        assert plan["strategy"] == strategy and 0.5 * vram * GIB < plan["device_bytes"] <= 0.9 * vram * GIB
        assert {(line["name"], line["place"]): line["bytes"] for line in plan["memory_plan"]}[
            "experts", place
        ] == experts
    assert not cramped["plan"]["fits"] and "only 256.0 MiB is free" in cramped["plan"]["refusal"]
    assert "of host memory" in cramped["fallback"]["refusal"] and "only 128.0 MiB" in cramped["fallback"]["refusal"]


def test_a_tokenizer_that_cannot_load_is_broken_and_a_template_only_warns(hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for %}")
    report = inspect(folder)
    assert not report["chat"] and "chat template cannot be compiled" in report["warnings"][0]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": {"type": "Unheard"}}))
    run("inspect", folder).assert_mistake("tokenizer.json")
