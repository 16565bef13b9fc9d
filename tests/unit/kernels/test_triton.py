"""The GPU's fast paths: on a GPU if there is one, and else on the CPU, under Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from paths import SUPPORT

from rayquant.kernels import fast_path, grouped_products
from rayquant.kernels.fast_path import FastPath, FastPathWarning
from rayquant.kernels.quantizers.activations import ROUND_TOKENS
from rayquant.models.forward.experts import ExpertCall, ExpertGroup, expert_sums

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
@pytest.mark.parametrize("check", ["compare", "solve", "compile"])
def test_the_kernels(check, tmp_path):
    """In a process of its own, because Triton reads TRITON_INTERPRET when a kernel is defined."""
    interprets = check != "compile" and DEVICE.type == "cpu"
    variables = {"TRITON_INTERPRET": str(int(interprets)), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, SUPPORT / "triton_checks.py", check]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def fast_here(monkeypatch):
    monkeypatch.setattr(fast_path, "DEVICE_TYPES", {DEVICE.type})


def doubled(values):
    return 2 * values


@pytest.mark.parametrize("wrong", [torch.neg, lambda values: values.mul_(2), lambda values: 1 / 0])
def test_a_fast_path_that_is_wrong_or_fails_gives_way_with_one_warning(fast_here, wrong):
    path = FastPath(doubled, wrong, lambda draws: [(draws.normal(4),)])
    with pytest.warns(FastPathWarning, match="doubled") as caught:
        assert path.on(DEVICE) is path.on(DEVICE) is doubled
    assert len(caught) == 1


@pytest.mark.parametrize("has_extras", [False, True])
def test_grouped_products_give_the_sums_of_single_experts(fast_here, monkeypatch, has_extras):
    monkeypatch.setattr(ROUND_TOKENS, "on", lambda *_: ROUND_TOKENS.plain)
    draws, products = fast_path.Draws(DEVICE), []
    module = SimpleNamespace(has_gate=False, act_fn=torch.relu, weights_inputs=has_extras)
    shapes = [(6, 8, 16), (6, 16, 8), (6, 8), (6, 16)][: 4 if has_extras else 2]
    stacks = (draws.integers(-1, 2, *shape, dtype=torch.bfloat16) for shape in shapes)
    group = ExpertGroup(module, range(2, 8), *stacks, rounds_inputs="int8" if has_extras else None)
    # Experts before the group, and one within it and one at its end that get no token.
    chosen = torch.tensor([0, 2, 3, 5, 6], device=DEVICE)[draws.normal(20, 5).argsort(-1)[:, :2]]
    call = ExpertCall(draws.normal(20, 16).bfloat16(), chosen, draws.normal(20, 2).sigmoid())
    assert grouped_products.can_group(call.hidden, group.gate_up, group.down)
    real = grouped_products.grouped_mm
    monkeypatch.setattr(
        grouped_products, "grouped_mm", lambda a, b, offs: products.append(len(a)) or real(a, b, offs=offs)
    )
    (grouped,) = expert_sums([call], [group])
    assert 2 < len(products) < 8 and max(products) <= 20
    monkeypatch.setattr(fast_path, "DEVICE_TYPES", set())
    (single,) = expert_sums([call], [group])
    assert (grouped - single).norm() < 0.01 * single.norm()
