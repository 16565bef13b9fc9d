"""Which tokens an expert is calibrated on, and the two ways that its rows reach it."""

import in_process
import pytest
import torch
from outputs import digests

from rayquant.methods.moe.tokens import RouterChoices, Routing, select
from rayquant.pipeline.planning.memory import LayerMemory

EXPERTS = 8


def sample(chosen, expert, cap, shard_groups, wider=None, all_experts=False):
    """The expert's tokens, numbered over all shard_groups."""

    def choices(own):
        return RouterChoices(chosen[own], chosen[own] + 1.0, None if wider is None else wider[own])

    tokens = torch.arange(len(chosen)).tensor_split(shard_groups)
    routings = [Routing.of([choices(own)], EXPERTS, all_experts) for own in tokens]
    selections = select([routing.counts() for routing in routings], range(expert, expert + 1), cap)
    kept = []
    for own, routing, selection in zip(tokens, routings, selections, strict=True):
        kept += own[routing.sample(selection).tokens].tolist()
    return kept


def skewed_choices():
    """Expert 7 gets all its 80 tokens from a sixteenth of the data."""
    chosen = torch.rand(1280, EXPERTS - 1, generator=torch.Generator().manual_seed(0)).argsort(-1)[:, :3]
    chosen[320:400, 0] = 7
    return chosen


def test_an_expert_under_the_cap_keeps_all_its_tokens_wherever_they_are():
    assert sample(skewed_choices()[:, :2], 7, cap=100, shard_groups=16) == list(range(320, 400))


@pytest.mark.parametrize("expert", [0, 7])
@pytest.mark.parametrize("extra_tokens", ["none", "wider", "all"])
@pytest.mark.parametrize("cap", [50, 400])
def test_the_sample_fills_the_cap_and_does_not_depend_on_the_shard_groups(expert, extra_tokens, cap):
    wider = skewed_choices()
    chosen = wider[:, :2]
    options = {"wider": wider if extra_tokens == "wider" else None, "all_experts": extra_tokens == "all"}
    own = set((chosen == expert).any(-1).nonzero()[:, 0].tolist())
    candidates = {
        "none": own,
        "wider": set((wider == expert).any(-1).nonzero()[:, 0].tolist()),
        "all": set(range(1280)),
    }
    kept = sample(chosen, expert, cap, shard_groups=1, **options)
    assert all(sample(chosen, expert, cap, shard_groups, **options) == kept for shard_groups in (2, 7))
    assert len(set(kept)) == min(cap, len(candidates[extra_tokens]))
    assert set(kept) <= candidates[extra_tokens]
    assert len(own & set(kept)) == min(cap, len(own))


@pytest.mark.parametrize(("all_experts", "extra"), [(False, [2]), (True, [2, 3])])
def test_an_expert_gets_only_extra_tokens_that_are_not_its_own(all_experts, extra):
    chosen = torch.tensor([[1, 1], [0, 1], [0, 2], [2, 3]])
    wider = None if all_experts else torch.tensor([[1, 0, 2], [0, 1, 3], [0, 2, 1], [2, 3, 0]])
    assert sample(chosen, 1, 9, 1, wider, all_experts) == [0, 0, 1, *extra]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq", "tuned"])
def test_rows_that_are_copied_for_each_group_give_the_same_bytes(models, rows_file, tmp_path, monkeypatch, method):
    settings = {"method": method, "calibration": rows_file, "group_size": 32, "max_expert_tokens": 300}
    found = []
    for copied in (False, True):
        monkeypatch.setattr(LayerMemory, "copies_routed_rows", copied)
        in_process.quantize(models("qwen2_moe"), tmp_path / str(copied), added_tokens=0, **settings)
        found.append(digests(tmp_path / str(copied)))
    assert found[0] == found[1]
