"""Each method must keep its lead over the simpler one below it."""

import in_process
import pytest
import tiny
import torch
from outputs import float_model, load_strictly

# The most KL that a method may have, as a share of the next simpler one's. Each is about 10% above what was measured.
MARGINS = {
    "llama": {("gptq", "rtn"): 0.17, ("refined", "gptq"): 0.70},
    "mixtral": {("gptq", "rtn"): 0.34, ("refined", "gptq"): 0.63},
}


def kl_divergence(source, out):
    """On a held-out set."""
    ids = torch.tensor(tiny.random_rows(seed=1)[:16])
    wanted = load_strictly(source, dtype=torch.float32)(ids).logits.log_softmax(-1)
    found = float_model(out, dtype=torch.float32)(ids).logits.log_softmax(-1)
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.mark.parametrize("family", MARGINS)
def test_refined_beats_gptq_which_beats_rtn(models, rows_file, tmp_path, family):
    source = models(family)
    kl = {}
    for method in ("rtn", "gptq", "refined"):
        in_process.quantize(source, tmp_path / method, method=method, bits=3, group_size=32, calibration=rows_file)
        kl[method] = kl_divergence(source, tmp_path / method)
    for (better, simpler), share in MARGINS[family].items():
        assert kl[better] < share * kl[simpler], kl
