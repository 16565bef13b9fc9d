"""`export`, which needs no Ray: the checkpoints that it starts from are made in this process."""

import shutil
import subprocess
import sys
from functools import cache

import in_process
import pytest
import releases
import tiny
import torch
from outputs import config_of, digests, float_model, float_tensors, load_strictly, tensors_of
from safetensors.torch import load_file, save_file

import rayquant
from rayquant import RayquantError
from rayquant.formats import checkpoint

FORMATS = ["gptq", "gptq-v2", "awq", "awq-gemv", "awq-gemv-fast", "llm-awq"]


@pytest.fixture(scope="module")
def made(models, tmp_path_factory):
    @cache
    def make(family, dtype=torch.bfloat16, **settings):
        out = tmp_path_factory.mktemp("quantized")
        in_process.quantize(models(family, dtype), out, **{"method": "rtn", "group_size": 64} | settings)
        return out

    return make


def edited(folder, copy, key, change):
    (file,) = shutil.copytree(folder, copy).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {key: change(tensors[key])}, file)
    return copy


def same_weights(first, second):
    ours, theirs = float_tensors(first), float_tensors(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_there_and_back_gives_the_same_files(made, tmp_path, name, asymmetric):
    start = made("mixtral", asymmetric=asymmetric)
    result = rayquant.export(start, tmp_path / "there", format=name)
    assert same_weights(tmp_path / "there", start)
    assert result.weight_bytes == sum(tensor.nbytes for tensor in tensors_of(tmp_path / "there").values())
    assert "transformers will not load the result" in " ".join(result.cautions)
    rayquant.export(tmp_path / "there", tmp_path / "back", format="compressed-tensors")
    before, after = digests(start, "*"), digests(tmp_path / "back", "*")
    assert {name for name, _ in before.items() ^ after.items()} == {"rayquant.json", "rayquant-files.json"}


@pytest.mark.parametrize("name", ["gptq", "llm-awq"])
def test_an_export_equals_quantizing_into_that_format(made, tmp_path, name):
    settings = {"dtype": torch.float16, "head_bits": 4}
    rayquant.export(made("llama", **settings), tmp_path / "new", format=name)
    direct = made("llama", format=name, **settings)
    assert digests(tmp_path / "new") == digests(direct)
    assert config_of(tmp_path / "new") == config_of(direct)


def test_mixed_schemes_and_extra_layers_keep_their_declarations(tmp_path):
    rules = [
        {"match": "*.o_proj", "bits": 3, "group_size": -1},
        {"match": "*.kv_b_proj", "bits": 8, "group_size": 32, "asymmetric": True},
        {"match": "*.shared_experts.*", "keep": "float"},
        {"match": "model.layers.2.*.experts.*", "bits": 2},
    ]
    source, start = releases.save_deepseek(tmp_path / "source"), tmp_path / "start"
    in_process.quantize(source, start, method="rtn", group_size=64, rules=rules, extra_layers="rtn")
    rayquant.export(start, tmp_path / "gptq", format="gptq", shard_size=1)
    rayquant.export(start, tmp_path / "same", format="compressed-tensors")
    assert len(list((tmp_path / "gptq").glob("*.safetensors"))) > 1
    assert config_of(tmp_path / "gptq")["quantization_config"]["checkpoint_format"] == "gptq_v2"
    assert same_weights(tmp_path / "gptq", start)
    assert same_weights(tmp_path / "same", start)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"head_bits": 8, "embedding_bits": 4}),
        ("mixtral", {"format": "compressed-tensors-fp8", "group_size": -1}),
        ("granitemoe", {"format": "awq-gemv-fast"}),
        ("gpt_oss", {"format": "gptq", "engine": "rayquant"}),
        ("gpt2", {}),
    ],
)
def test_a_dense_export_is_an_ordinary_checkpoint(made, models, tmp_path, family, settings):
    start, dense = made(family, **settings), tmp_path / "dense"
    rayquant.export(start, dense, format="dense")
    before, after = tensors_of(models(family)), tensors_of(dense)
    assert after.keys() - before.keys() == ({"lm_head.weight"} if family == "llama" else set())
    assert all((after[key].shape, after[key].dtype) == (tensor.shape, tensor.dtype) for key, tensor in before.items())
    assert "quantization_config" not in config_of(dense)
    assert torch.equal(load_strictly(dense)(tiny.probe_ids()).logits, float_model(start)(tiny.probe_ids()).logits)


def test_a_released_encoding_can_only_be_decoded(models, tmp_path):
    encoded, decoded = releases.release(models("gpt_oss"), tmp_path, releases.mxfp4_stacks, {"quant_method": "mxfp4"})
    rayquant.export(encoded, tmp_path / "dense", format="dense")
    assert same_weights(tmp_path / "dense", decoded)
    with pytest.raises(RayquantError, match="which no integer format can take"):
        rayquant.export(encoded, tmp_path / "packed", format="compressed-tensors")


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ({"format": "gptq"}, "compressed-tensors", "do not fit the bfloat16"),
        ({"bits": 8}, "awq", "only 4 bits"),
        ({"group_size": 32}, "awq-gemv", "group sizes 64, 128, not 32"),
        ({"embedding_bits": 8}, "gptq", "quantized embedding"),
        ({}, "compressed-tensors-fp8", "format cannot be"),
    ],
)
def test_what_would_change_a_weight_is_refused_before_any_is_written(made, tmp_path, settings, name, message):
    with pytest.raises(RayquantError, match=message):
        rayquant.export(made("llama", **settings), tmp_path / "new", format=name)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("start", "leaf", "change", "message"),
    [
        ("compressed-tensors", "weight_scale", lambda scales: scales * 1e-5, "do not fit the float16"),
        ("compressed-tensors", "weight_scale", lambda scales: scales * 1e9, "do not fit the float16"),
        ("gptq", "g_idx", lambda groups: groups.flip(0), "activation order"),
        ("gptq", "qzeros", lambda zeros: zeros - 1, "that the config declares"),
    ],
)
def test_another_tools_oddities_are_refused(made, tmp_path, start, leaf, change, message):
    odd = edited(made("llama", format=start), tmp_path / "odd", f"model.layers.2.mlp.up_proj.{leaf}", change)
    with pytest.raises(RayquantError, match=message):
        rayquant.export(odd, tmp_path / "new", format="awq")


def test_quantized_activations_are_not_dropped(made, tmp_path):
    start = shutil.copytree(made("llama"), tmp_path / "start")
    config = config_of(start)["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    releases.edit_config(start, quantization_config=config)
    with pytest.raises(RayquantError, match="also quantizes activations"):
        rayquant.export(start, tmp_path / "new", format="gptq")


def test_a_base_models_keys_get_the_prefix_that_gptqmodel_needs(models, tmp_path):
    source = shutil.copytree(models("gpt2"), tmp_path / "source")
    tiny.edit_tensors(source, lambda t: t.update({key.removeprefix("transformer."): t.pop(key) for key in list(t)}))
    for name in ("gptq", "compressed-tensors"):
        in_process.quantize(source, tmp_path / name, method="rtn", format=name)
    rayquant.export(tmp_path / "compressed-tensors", tmp_path / "exported", format="gptq")
    assert "h.0.attn.c_attn.weight_packed" in tensors_of(tmp_path / "compressed-tensors")
    assert tensors_of(tmp_path / "exported").keys() == tensors_of(tmp_path / "gptq").keys()
    assert all(key.startswith("transformer.") for key in tensors_of(tmp_path / "gptq"))


def test_from_a_bucket_to_a_bucket(made, bucket, tmp_path):
    rayquant.export(bucket.upload(made("llama"), "start"), f"s3://{bucket.name}/new", format="awq")
    rayquant.export(made("llama"), tmp_path / "local", format="awq")
    assert digests(bucket.download("new", tmp_path / "copy"), "*") == digests(tmp_path / "local", "*")


def test_only_a_quantized_checkpoint_and_a_free_folder_are_taken(made, models, tmp_path):
    with pytest.raises(RayquantError, match="is not quantized"):
        rayquant.export(models("llama"), tmp_path / "new", format="gptq")
    start = made("llama")
    before = digests(start, "*")
    with pytest.raises(RayquantError, match="holds other files"):
        rayquant.export(start, start, format="gptq")
    assert digests(start, "*") == before


def test_a_failed_export_leaves_nothing_and_a_killed_one_can_be_repeated(made, tmp_path):
    start, new = made("llama"), tmp_path / "new"
    broken = edited(start, tmp_path / "broken", "model.norm.weight", lambda norm: norm * torch.nan)
    with pytest.raises(RayquantError, match=r"model\.norm\.weight holds NaN"):
        rayquant.export(broken, new, format="gptq", shard_size=1)
    assert not list(new.iterdir())
    for name in ("rayquant-export.unfinished", "model-00001-of-00009.safetensors"):
        (new / name).touch()
    rayquant.export(start, new, format="gptq")
    assert same_weights(new, start)
    assert not list(new.glob("rayquant-export*"))


def test_the_codes_are_read_once_and_a_linear_at_a_time(made, tmp_path, monkeypatch):
    start, read = made("mixtral"), []
    whole = checkpoint.Checkpoint.read_packed

    def counted(self, module, device, codes=True):
        read.extend([module] * codes)
        return whole(self, module, device, codes)

    monkeypatch.setattr(checkpoint.Checkpoint, "read_packed", counted)
    rayquant.export(start, tmp_path / "new", format="gptq")
    assert sorted(read) == sorted(key.rpartition(".")[0] for key in tensors_of(start) if key.endswith("_packed"))


@pytest.mark.exhaustive
def test_the_command_runs_without_ray(made, tmp_path):
    code = "import sys; sys.modules['ray'] = None; from rayquant.cli import main; main()"
    arguments = ["export", made("llama"), tmp_path / "new", "--format", "awq-gemv"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "vLLM will not load the result" in done.stdout
    assert same_weights(tmp_path / "new", made("llama"))
