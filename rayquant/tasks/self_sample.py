"""The one task that holds a whole model: the source writes its own calibration text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from rayquant.errors import RayquantError
from rayquant.events import Stage
from rayquant.models.forward.experts import call_experts
from rayquant.models.forward.patching import forwards_replaced
from rayquant.models.hf.config import load_tokenizer
from rayquant.models.hf.meta_model import MetaModel, install
from rayquant.models.hf.self_sampling import Script, sample_rows
from rayquant.tasks.context import TaskContext
from rayquant.tasks.task import Assignment, Task
from rayquant.tasks.weight_store import SourceLayer


@dataclass(frozen=True)
class SelfSample(Task[list[list[int]]]):
    prefixes: Sequence[Sequence[int]]
    """Of each row. An empty one stands for the start of a text or conversation."""
    length: int
    seed: int

    @property
    def stage(self) -> Stage:
        return Stage("sampling calibration text")

    def run(self, context: TaskContext) -> list[list[int]]:
        whole = MetaModel(context.config, context.meta_model.dtype, context.device)
        install(whole.model, context.weights.source_non_layer())
        expert_forwards = {}
        for index, structure in enumerate(context.plan.layers):
            layer = context.weights.load(SourceLayer(index)).layer.module
            whole.layers[index] = layer
            if structure.experts:
                groups = list(context.weights.all_experts(SourceLayer(index)))
                expert_forwards[layer.get_submodule(structure.experts.module)] = partial(call_experts, groups)
                context.cache.drop(lambda key: key.kind == "weights")
        script = _script(context.assignment)
        prefixes = [prefix or script.opening[: self.length // 2] for prefix in self.prefixes]
        # Given a slice of the positions, torch's CPU product would copy the head's weights once for every row.
        whole.head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        with forwards_replaced(expert_forwards):
            return sample_rows(whole.model, script, prefixes, self.length, torch.Generator().manual_seed(self.seed))


def _script(assignment: Assignment) -> Script:
    try:
        tokenizer = load_tokenizer(assignment.source.folder, assignment.trusted)
    except RayquantError as error:
        raise RayquantError(f"{error} Without it the model writes no text; calibrate on rows of input_ids.") from None
    return Script.of(tokenizer)
