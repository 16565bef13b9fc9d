"""The task that trains a layer's dense linears together, against the source's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from rayquant.events import Stage
from rayquant.methods.training import Loss, relative_loss, train
from rayquant.models.forward.layer_state import Call, hidden_states
from rayquant.models.forward.partial import BatchRun
from rayquant.models.hf.meta_model import installed
from rayquant.tasks.compare import batch_pairs
from rayquant.tasks.context import TaskContext
from rayquant.tasks.part_files import WrittenPart
from rayquant.tasks.parts import PartBuilder
from rayquant.tasks.passes import ShardGroup
from rayquant.tasks.task import Task
from rayquant.tasks.weight_store import QuantizedLayer, SourceLayer


@dataclass(frozen=True)
class TrainLinears(Task[WrittenPart]):
    """The last shard group is held out. Both models leave out the routed experts."""

    layer: QuantizedLayer
    inputs: Sequence[ShardGroup]
    source_inputs: Sequence[ShardGroup]

    @property
    def stage(self) -> Stage:
        return Stage("training", self.layer.index)

    def run(self, context: TaskContext) -> WrittenPart:
        index = self.layer.index
        meta_model = context.meta_model
        student = context.weights.load(self.layer).layer
        teacher = context.weights.load(SourceLayer(index)).layer
        recipes = context.recipe.module_recipes[index]
        linears = [linear for linear in student.structure.linears if recipes[linear.name].trains]

        def loss(call: Call, wanted: Tensor, weights: list[Tensor]) -> Tensor:
            tensors = {linear.key: weight.to(meta_model.dtype) for linear, weight in zip(linears, weights, strict=True)}
            with installed(student.module, tensors):
                return relative_loss(hidden_states(BatchRun(student, call).output()), wanted)

        def batch_losses(groups: slice) -> list[Loss]:
            """Of as many batches as there is room for."""
            losses: list[Loss] = []
            tokens = 0
            for source, quantized in batch_pairs(context, self.source_inputs[groups], self.inputs[groups]):
                tokens += quantized.ids.numel() if losses else 0
                if tokens > context.plan.execution.resident_tokens:
                    break
                wanted = hidden_states(BatchRun(teacher, meta_model.call(index, *source)).output())
                losses.append(partial(loss, meta_model.call(index, *quantized), wanted))
            return losses

        context.cache.trim(context.plan.execution.memory_budget // 2)
        modules = list(map(context.weights.names(self.layer).module, linears))
        schemes = [recipes[linear.name].scheme for linear in linears]
        checkpoint = context.weights.checkpoint(self.layer)
        start = [checkpoint.read_packed(module, context.device) for module in modules]
        trained = train(start, schemes, batch_losses(slice(-1)), batch_losses(slice(-1, None)), context.recipe.seed)
        builder = PartBuilder(context, index)
        for module, weight, scheme in zip(modules, trained, schemes, strict=True):
            builder.add_weight(module, weight, scheme)
        return builder.write("trained")
