"""Recipes, flags and a checkpoint's JSON past any real use get a short refusal that names the cause."""

import json
import os

import pytest
import torch
import yaml
from safetensors.torch import save_file

from rayquant import RayquantError
from rayquant.formats import adapter
from rayquant.pipeline.request import JobFolders
from rayquant.pipeline.source import Source
from rayquant.settings import Settings, parse
from rayquant.settings.rules import Rule, check_matching_time
from rayquant.storage import Folder


def doubling(first, wrap):
    """Each anchor stands for two of the one before."""
    return f"[&a0 {first}, " + ", ".join(f"&a{n + 1} " + wrap % f"[*a{n}, *a{n}]" for n in range(28)) + "]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("x", "%s"), "more than 50,000 values"),
        (doubling("{match: x}", "{<<: %s}"), "more than 50,000 values"),
        (doubling("x" * 100_000, "%s"), "1 MiB, with its aliases"),
        ("&a [*a]", "inside what it stands for"),
        ("[" * 5000, "nested more than 32"),
        ("x" * 2**21, "larger than the limit"),
        ("1" + ":1" * 1000, "more than 100 digits"),
        ("[{match: x, group_size: 32, group-size: 64}]", "'group-size' is given twice"),
        ("2027-13-01", "no valid timestamp"),
        ("!!bool maybe", "no valid bool"),
        (json.dumps([{"match": "re:" + "(" * 3000}]), "nested too deeply"),
        (json.dumps([{"match": "re:a{99999999999999999999}"}]), "not a regular expression"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_in_a_recipe_or_a_flag(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(f"rules: {text}")
    for arguments in (({}, tmp_path / "recipe.yaml"), ({"rules": text},)):
        with pytest.raises(RayquantError, match=message) as caught:
            parse(Settings, *arguments)
        assert len(str(caught.value)) < 500


def test_a_thousand_rules_with_aliases_are_within_the_limits():
    rules = ["&first {match: a, bits: 8, group_size: 32}", *(f"{{<<: *first, match: a{n}}}" for n in range(999))]
    text = f"[{', '.join(rules)}]"
    assert parse(Settings, {"rules": text}) == parse(Settings, {"rules": yaml.safe_load(text)})


def test_a_rule_that_backtracks_is_named():
    rules = [Rule(match="*.*.*.*x"), Rule(match=r"re:(?!.*mlp).*\.\d+\..*")]
    names = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(1000)]
    check_matching_time(rules, names)
    with pytest.raises(RayquantError, match=r"'re:\(\.\*\)\*x' takes too long"):
        check_matching_time([*rules, Rule(match="re:(.*)*x")], names)


@pytest.mark.parametrize("name", ["tokens", "samples", "tensor_parallel", "workers", "threads", "actor_timeout"])
def test_numbers(name):
    with pytest.raises(RayquantError, match=f"{name} cannot be .* less than or equal to"):
        parse(Settings, {name: 10**12})


@pytest.mark.parametrize("spill_dir", ["out/spill", "work"])
def test_ray_does_not_spill_into_the_jobs_folders(tmp_path, spill_dir, monkeypatch):
    monkeypatch.setattr("rayquant.pipeline.request.is_shared", lambda settings: False)
    settings = parse(Settings, {"spill_dir": tmp_path / spill_dir, "work_dir": tmp_path / "work"})
    with pytest.raises(RayquantError, match="cannot spill into"):
        JobFolders.checked("model", tmp_path / "out", settings)


def header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def tensor(**changes):
    return header(json.dumps({"a" * 5000: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | changes}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"[" * 100_000, "nested more than 64"),
        ("config.json", b'{"a":' * 65 + b"1" + b"}" * 65, "nested more than 64"),
        ("config.json", b"[" + b"[]," * 6_000_000, "more than 5,000,000 values"),
        ("model.safetensors.index.json", b'{"weight_map": [1]}', "no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": 1}}', "no weight_map"),
        ("model.safetensors", header("[" * 100_000), "nested more than 64"),
        ("model.safetensors", tensor(shape=[10**9, 10**9]), "does not fit its shape"),
        ("model.safetensors", tensor(shape=["a" * 10, 10**9]), "are not sizes"),
        ("model.safetensors", tensor(shape=[2**60] * 10_000), "are not sizes"),
        ("model.safetensors", tensor(data_offsets=[-1, -1]), "are not sizes"),
    ],
    ids=lambda value: value[:12],
)
def test_a_checkpoints_json(tmp_path, name, content, message):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RayquantError, match=message) as caught:
        Source.open(tmp_path, download=False)
    assert len(str(caught.value)) < 2000


def test_a_huge_config_is_not_read(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 10**12)
    with pytest.raises(RayquantError, match="larger than the limit of 100 MB"):
        Source.open(tmp_path, download=False)


@pytest.mark.parametrize("alphas", [{"lora_alpha": "8"}, {"alpha_pattern": [1]}, {"alpha_pattern": {"(": 1}}])
def test_an_adapters_alphas(tmp_path, alphas):
    (tmp_path / adapter.CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA"} | alphas))
    save_file(
        {adapter.peft_key(f"a.{leaf}"): torch.ones(1, 1) for leaf in adapter.LEAVES}, tmp_path / adapter.WEIGHTS_FILE
    )
    with pytest.raises(RayquantError, match=r"alphas .* cannot be used"):
        adapter.read_pairs(Folder.at(tmp_path))
