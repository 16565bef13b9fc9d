"""Passes that an actor keeps between tasks are only a cache."""

import gc
import weakref

import in_process
import pytest
import tiny
import torch
from outputs import digests

from rayquant.models.discovery.discover import discover
from rayquant.models.forward.partial import BatchRun
from rayquant.models.forward.patching import StopForward, forwards_replaced
from rayquant.models.hf.meta_model import MetaModel
from rayquant.tasks.device_cache import DeviceCache


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "olmo2"])
def test_whole_lean_and_dropped_passes_give_the_same_bytes(models, rows_file, tmp_path, monkeypatch, family):
    add = DeviceCache.add
    visit = BatchRun._visit
    attention_runs = []

    def counted(run, name, *args, **kwargs):
        attention_runs[-1] += name.endswith(("q_proj", "q_b_proj")) and name not in run._outputs
        return visit(run, name, *args, **kwargs)

    def add_lean(cache, key, value, tensors, shrink=None):
        add(cache, key, value, shrink() if shrink else tensors)

    monkeypatch.setattr(BatchRun, "_visit", counted)
    found = []
    for name, policy in {"whole": add, "lean": add_lean, "dropped": lambda *_: None}.items():
        monkeypatch.setattr(DeviceCache, "add", policy)
        attention_runs.append(0)
        in_process.quantize(models(family), tmp_path / name, calibration=rows_file, group_size=32)
        found.append(digests(tmp_path / name))
    assert found[0] == found[1] == found[2]
    assert attention_runs[0] <= attention_runs[1] < attention_runs[2]


def test_a_stopped_pass_frees_its_tensors_without_the_garbage_collector():
    module, alive = torch.nn.Identity(), []

    def stop():
        tensor = torch.ones(1)
        alive.append(weakref.ref(tensor))
        raise StopForward

    gc.disable()
    try:
        with forwards_replaced({module: stop}):
            module()
        assert alive[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", {"q_proj", "k_proj"}),
        ("gpt_oss", {"q_proj", "k_proj"}),
        ("deepseek_v3", {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}),
        ("gpt2", {"c_attn"}),
    ],
)
def test_queries_and_keys_are_known_by_what_they_do(family, names):
    layer = discover(MetaModel(tiny.config_of(family), torch.float32, torch.device("cpu")))[-1]
    assert {linear.name.rpartition(".")[2] for linear in layer.linears if linear.feeds_softmax} == names
