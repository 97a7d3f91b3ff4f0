"""llama.cpp's names for `--format` give each tensor the type that its quantizer gives it."""

import json

import gguf
import pytest

import mixes
import tiny
from harness import run


@pytest.mark.parametrize("case", mixes.CASES)
def test_each_tensor_has_llama_cpps_type(tmp_path, case):
    source, wanted = mixes.build(case, tmp_path), json.loads(mixes.GOLDEN.read_text())[case]
    for name in mixes.NAMES:
        done = run("convert", "--model", source, "--format", name, "--dry-run", "--json")
        assert done.returncode == 0, done.stderr
        tensors = json.loads(done.stdout)["tensors"]
        assert mixes.by_module((tensor["name"], tensor["to"]) for tensor in tensors) == wanted[name]["types"], name


def test_the_file_is_named_and_labelled_after_its_mix_and_a_rule_comes_first(tmp_path):
    source, wanted = tiny.write(tmp_path / "tiny", expert_width=256), json.loads(mixes.GOLDEN.read_text())["dense"]
    for name in mixes.NAMES:
        flags = ("--format", name, "--tensor-type", "blk.1.ffn_down=q8_0", "--no-verify")
        assert run("convert", "--model", source, "--out", tmp_path / name, *flags).returncode == 0
        reader = gguf.GGUFReader(tmp_path / name / f"tiny-{name}.gguf")
        assert reader.fields["general.file_type"].contents() == wanted[name]["file_type"]
        assert [it.tensor_type.name for it in reader.tensors if "blk.1.ffn_down" in it.name] == ["Q8_0"]
