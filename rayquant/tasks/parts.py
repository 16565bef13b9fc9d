"""Putting results into the output's format, and the tasks on parts that need no activations."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.events import LinearRecord, Stage
from rayquant.formats import adapter
from rayquant.formats.checkpoint import file_content, first_not_finite, torch_dtype
from rayquant.formats.containers.safetensors import Part
from rayquant.formats.registry import FORMATS
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.quantize_matrix import SolvedLinear, StackedLinears
from rayquant.methods.recipe import ModuleRecipe
from rayquant.tasks.context import TaskContext
from rayquant.tasks.part_files import WrittenPart, layer_folder
from rayquant.tasks.stored import Stored
from rayquant.tasks.task import Task


@dataclass
class PartBuilder:
    """Collects what one task adds to a layer, or with no `layer`, to the rest of the model."""

    context: TaskContext
    layer: int | None
    _packed: dict[str, Tensor] = field(default_factory=dict)
    _floats: dict[str, Tensor] = field(default_factory=dict)

    def add_linears(self, linears: Iterable[SolvedLinear]) -> None:
        for linear in linears:
            self.add_weight(linear.module, linear.weight, linear.scheme)

    def add_weight(self, module: str, weight: Quantized | Tensor, scheme: Scheme) -> None:
        if not isinstance(weight, Quantized):
            self.add_float(f"{module}.weight", weight)
            return
        leaves = FORMATS[self.context.recipe.format].encode(weight, scheme)
        leaves.update(zip(adapter.LEAVES, weight.correction or (), strict=False))
        self._packed |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}

    def add_float(self, key: str, tensor: Tensor) -> None:
        """It keeps the dtype of the source's float tensor that it replaces. Any other gets the model's."""
        weights = self.context.weights
        stored = weights.source.weights.get(key)
        dtype = torch_dtype(stored.values) if stored and stored.encoding == "plain" else weights.model_dtype
        is_input_major = self.layer is not None and key in self.context.plan.names.layers[self.layer].input_major
        self._floats[key] = (tensor.T if is_input_major else tensor).to(dtype)

    def content(self) -> Tensor:
        """The bytes of the part's file."""
        overflowed = first_not_finite(list(self._floats.values()))
        if overflowed is not None:
            key = list(self._floats)[overflowed]
            raise RayquantError(f"{key} no longer fits {self._floats[key].dtype} once it is rescaled.")
        return file_content(self._packed | self._floats)

    def write(self, name: str, records: tuple[LinearRecord, ...] = ()) -> WrittenPart:
        return WrittenPart(write_file(self.context, f"{layer_folder(self.layer)}/{name}", self.content()), records)


def write_file(context: TaskContext, stem: str, content: Tensor) -> Part:
    return Part.write(context.assignment.work, stem, content.numpy().data)


@dataclass(frozen=True)
class WritePart(Task[Part]):
    """A large file is hashed and written while the device goes on with its next task."""

    layer: int
    name: str
    content: Stored[Tensor]

    role = "storage"

    @property
    def stage(self) -> Stage:
        return Stage("writing weights", self.layer)

    def run(self, context: TaskContext) -> Part:
        return write_file(context, f"{layer_folder(self.layer)}/{self.name}", context.store.view(self.content))


@dataclass(frozen=True)
class VerifyParts(Task[bool]):
    parts: Sequence[Part]

    role = "storage"

    @property
    def stage(self) -> Stage:
        return Stage("verifying")

    def run(self, context: TaskContext) -> bool:
        return all(part.is_intact(context.assignment.work) for part in self.parts)


@dataclass(frozen=True)
class ConvertTensors(Task[WrittenPart]):
    """Decodes tensors that no calibration reaches, and quantizes those that have a recipe by RTN."""

    layer: int | None
    recipes: Mapping[str, ModuleRecipe | None]
    """By each tensor's key in the output."""

    is_background = True

    @property
    def stage(self) -> Stage:
        return Stage("converting tensors", self.layer)

    def run(self, context: TaskContext) -> WrittenPart:
        source = context.weights.source
        # A head that is untied here has no key of its own in the source.
        source_keys = {key: key if key in source.weights else context.plan.names.non_layer[key] for key in self.recipes}
        context.reader.expect("conversion", [entry for key in source_keys.values() for entry in source.stored(key)])
        builder = PartBuilder(context, self.layer)
        linears = []
        for key, module_recipe in self.recipes.items():
            weight = source.read(source_keys[key], context.device, context.weights.model_dtype)
            if module_recipe:
                matrix = StackedLinears({key.removesuffix(".weight"): len(weight)}, tokens=0)
                linears += context.solver(module_recipe).quantize([matrix], weight[None], None)
            else:
                builder.add_float(key, weight)
        context.reader.expect("conversion", [])
        builder.add_linears(linears)
        report_layer = len(context.plan.layers) if self.layer is None else self.layer
        return builder.write("converted", context.records(report_layer, linears))
