"""The one task that holds a whole model."""

from collections.abc import Sequence
from functools import partial

import torch

from rayquant.actors.messages import Outcome, Weights
from rayquant.actors.worker import Worker
from rayquant.errors import RayquantError
from rayquant.models.forward.experts import call_experts
from rayquant.models.forward.patching import forwards_replaced
from rayquant.models.hf.config import load_tokenizer
from rayquant.models.hf.meta_model import Skeleton, install
from rayquant.models.hf.self_sampling import Script, sample_rows


def sample(worker: Worker, openings: Sequence[Sequence[int]], length: int, seed: int) -> Outcome[list[list[int]]]:
    """A row that goes on from each opening. An empty one stands for the start of a text or conversation."""
    whole, stand_ins = Skeleton(worker.config, worker.skeleton.dtype, worker.device), {}
    install(whole.model, worker.outer_tensors()[0])
    for index, structure in enumerate(worker.plan.layers):
        layer = whole.layers[index] = worker.load(Weights(index))[0].layer.module
        if structure.experts:
            groups = list(worker.expert_groups(Weights(index)))
            stand_ins[layer.get_submodule(structure.experts.module)] = partial(call_experts, groups)
    script = _script(worker)
    openings = [opening or script.opening[: length // 2] for opening in openings]
    # Given a slice of the positions, torch's CPU product would copy the head's weights once for every row.
    whole.head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    with forwards_replaced(stand_ins):
        rows = sample_rows(whole.model, script, openings, length, torch.Generator().manual_seed(seed))
    return Outcome(rows)


def _script(worker: Worker) -> Script:
    try:
        tokenizer = load_tokenizer(worker.source_folder, worker.trusted)
    except RayquantError as error:
        raise RayquantError(f"{error} Without it the model writes no text; calibrate on rows of input_ids.") from None
    return Script.of(tokenizer)
