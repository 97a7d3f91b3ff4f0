"""`--ram-limit`, and experts that are read from disk."""

import json
import re
from pathlib import Path

import pytest

import checkpoints
from harness import run, serve

MIB = 1 << 20
CPU = ["--device", "cpu", "--num-tokens", 512, "--max-running-requests", 1, "--max-prefill-length", 64]


def planned(model, *flags):
    result = run("inspect", "--json", model, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["plan"]


def experts(plan):
    return {line["place"]: line["bytes"] for line in plan["memory_plan"] if line["name"] == "experts"}


def replies(server):
    body = {"max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    prompts = [[7], list(range(3, 103))]
    return [server.post("/v1/completions", body | {"prompt": prompt}).json()["choices"] for prompt in prompts]


def bytes_read(server):
    return float(re.search(r"^spillway_expert_disk_bytes_total\S* (\S+)", server.get("/metrics").text, re.M)[1])


def test_ram_holds_what_vram_lacks_and_only_the_rest_is_on_disk(granite):
    whole = experts(planned(granite, "--vram", "2GiB", "--ram", "64GiB"))
    cache = whole["gpu"]
    assert set(whole) == {"gpu", "host"} and cache > 300 * MIB

    def within(limit):
        plan = planned(granite, "--vram", "2GiB", "--ram", "64GiB", "--ram-limit", limit)
        assert plan["host_bytes"] < limit and experts(plan)["gpu"] >= cache - 6 * MIB
        assert plan["memory_plan"] == planned(granite, "--vram", "2GiB", "--ram", limit)["memory_plan"]
        return plan

    cramped = within(1536 * MIB)
    assert sum(experts(cramped).values()) == whole["host"] and experts(cramped)["disk"] > 0
    assert any("--ram-limit" in warning for warning in cramped["warnings"])
    together = within(1536 * MIB + experts(cramped)["disk"] + 6 * MIB)
    assert experts(together)["host"] < whole["host"] and (together["disk_bytes"], together["warnings"]) == (0, [])
    assert "raise --ram-limit" in planned(granite, "--device", "cpu", "--ram-limit", "200MiB")["refusal"]


@pytest.mark.parametrize("name", ["qwen3.6-moe-nvfp4", "gpt-oss-mxfp4"])
def test_experts_from_disk_give_the_same_bits(tmp_path, name):
    checkpoints.build(name, tmp_path)
    flags = [*CPU, "--prefix-cache-ram", 0]
    with serve(*flags, model=tmp_path, expect="ok") as server:
        wanted = replies(server)
        assert bytes_read(server) == 0
    least = float(re.search(r"needs ([\d.]+) MiB", planned(tmp_path, *flags, "--ram-limit", "1MiB")["refusal"])[1])
    # The process itself is given 160 MiB, and the plan nine tenths of the rest.
    limit = int((160 + (least + 0.2) / 0.9) * MIB)
    with serve(*flags, "--ram-limit", limit, model=tmp_path, expect="ok") as server:
        assert replies(server) == wanted and bytes_read(server) > 0


def test_a_model_of_twice_the_limit_stays_within_it(granite):
    limit = 1200 * MIB
    with serve(*CPU, "--ram-limit", limit, model=granite) as server:
        body = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        assert "Paris" in server.post("/v1/completions", body).json()["choices"][0]["text"]
        (worker,) = server.health()["workers"]
        status = Path(f"/proc/{worker['pid']}/status").read_text()
        assert 0.7 * limit < 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < limit
        assert bytes_read(server) > 0 and experts(worker)["disk"] > limit


def test_inspect_leads_with_where_the_experts_lie_and_what_that_costs(granite):
    machines = [("16GiB", "64GiB"), ("2GiB", "64GiB"), ("2GiB", "1GiB")]
    reports = [json.loads(run("inspect", "--json", granite, "--vram", v, "--ram", r).stdout) for v, r in machines]
    places = [report["plan"]["expert_bytes"] for report in reports]
    assert [[place for place, size in it.items() if size] for it in places] == [
        ["vram"],
        ["vram", "ram"],
        ["vram", "ram", "disk"],
    ]
    assert {sum(it.values()) for it in places} == {24 * 32 * 3 * 1024 * 512 * 2}
    assert "VRAM 500.0 GB/s (assumed)" in reports[0]["decode"]["assumptions"][1]
    assert reports[0]["decode"]["tokens_per_second"] > reports[2]["decode"]["tokens_per_second"] > 0

    text = run("inspect", granite, "--vram", "2GiB", "--ram", "1GiB").stdout
    _, where, speed, *_ = text.splitlines()
    assert re.search("in VRAM .* in RAM .* on disk", where) and "tok/s" in speed
    assert re.search(r"disk [\d.]+ GB/s;", text) and "It fits" not in text
