"""A checkpoint as an engine sees it."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from rayquant.formats.declaration import Declaration
from rayquant.kernels.quantizers.scheme import Scheme

VLLM = "vLLM"
SGLANG = "SGLang"
TRANSFORMERS = "transformers"
GPTQMODEL = "GPTQModel"
ENGINES = (VLLM, SGLANG, TRANSFORMERS, GPTQMODEL)
SERVERS = (VLLM, SGLANG)


class Shape(NamedTuple):
    """A quantized linear as the engines run it, fused with its neighbours. A routed expert goes by its last one."""

    parts: tuple[tuple[int, int], ...]
    """The rows of each part, and the most ranks that they are cut over."""
    columns: int
    splits_columns: bool
    is_expert: bool

    def on_rank(self, ranks: int) -> tuple[int, int]:
        rows = sum(rows // min(ranks, most) for rows, most in self.parts)
        return rows, self.columns // ranks if self.splits_columns else self.columns


@dataclass(frozen=True)
class Output:
    """What a loader's verdict depends on."""

    format: str
    declared: Declaration
    family: str = "llama"
    """The text model's `model_type`."""
    model_type: str = "llama"
    """As config.json has it."""
    linears: Mapping[str, Set[str]] = field(default_factory=dict)
    """The kinds of linear, such as `mlp.experts.up_proj`, by how they are stored, such as `int4`."""
    conv1d: bool = False
    """Whether transformers holds the linears as GPT-2's `Conv1D`."""
    converts_floats: bool = False
    """Whether transformers merges or splits some float weight as it loads it."""
    initialises_from_weights: bool = False
    """Whether the family's initialisation, which transformers runs after loading, needs a linear's float weight."""
    float_linears: bool = False
    """Whether a linear in the layers, other than a router, stays float."""
    float_experts: bool = False
    """Whether some layer's routed experts stay float."""
    single_float_experts: bool = False
    """Whether single experts may stay float beside quantized ones."""
    experts_load_singly: bool = True
    """Whether transformers can load this family's experts from one linear each."""
    expert_names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    expert_biases: bool = False
    has_fused_experts: bool = False
    """Whether they are stored in the layout of `formats.fused_experts`."""
    moe_blocks: frozenset[str] = frozenset()
    """The modules, on disk, that hold routed experts."""
    has_adapter: bool = False
    shapes: frozenset[Shape] = frozenset()
    """Of the linears that Marlin runs: packed integers and FP4."""
    block_shapes: frozenset[Shape] = frozenset()
    """Of those that are rounded to FP8 blocks."""
    ranks: int = 1

    @property
    def is_compressed_tensors(self) -> bool:
        return self.format.startswith("compressed-tensors")

    @property
    def is_export_only(self) -> bool:
        return self.format in ("modelopt", "w4afp8")

    @property
    def is_gptq(self) -> bool:
        return self.format.startswith("gptq")

    @property
    def expert_schemes(self) -> set[Scheme]:
        return set(self.declared.experts.values())

    @property
    def has_int8_inputs(self) -> bool:
        return self.uses(lambda scheme: scheme.int8_inputs)

    def uses(self, kind: Callable[[Scheme], bool]) -> bool:
        return any(map(kind, self.declared.schemes))


class Limit(NamedTuple):
    engines: tuple[str, ...]
    reason: str
    applies: Callable[[Output], object]
    silent: bool = False
    """Whether the engine, left to itself, gives wrong outputs instead of an error."""
    remedy: str = ""
    """What to change, in the imperative."""
    when: str = ""
    """The only circumstance in which the engine fails, if there is one, such as `with expert parallelism`."""
