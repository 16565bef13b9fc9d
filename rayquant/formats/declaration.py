"""What an output's config has to say, before any format spells it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rayquant.kernels.quantizers.scheme import Scheme

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""The linears that vLLM and SGLang run as one, which must therefore share a scheme."""


@dataclass(frozen=True)
class Declaration:
    """Modules go by their names on disk, and by any other that a loader knows them by."""

    scheme: Scheme
    linears: Mapping[str, Scheme] = field(default_factory=dict)
    experts: Mapping[str, Scheme] = field(default_factory=dict)
    """By the name of a layer's experts, such as `model.layers.3.mlp.experts`."""
    floats: Sequence[str] = ()
    float_trees: Sequence[str] = ()
    """Modules with nothing quantized anywhere below them."""
    fp8: Sequence[str] = ()
    fp8_block: tuple[int, int] = (128, 128)
    head: Sequence[str] = ()
    embedding: Sequence[str] = ()
    """The names of these two, if they are quantized. They are among the linears as well."""
    kv_cache: bool = False
    """Whether attention has scales for an FP8 cache."""

    @property
    def schemes(self) -> list[Scheme]:
        """Those in use, with the routed experts' first."""
        return list(dict.fromkeys([*self.experts.values(), *self.linears.values()])) or [self.scheme]


def _fused_names(module: str) -> list[str]:
    block, _, leaf = module.rpartition(".")
    return [f"{block}.{fused}" for fused, parts in FUSED.items() if leaf in parts]


def fused_name(module: str) -> str:
    return next(iter(_fused_names(module)), module)


def fused_parts(module: str) -> list[str]:
    """The linears that may run as one with it, itself included. An expert's gate and up may be `w1` and `w3`."""
    block, _, leaf = module.rpartition(".")
    parts = next((parts for parts in (*FUSED.values(), ("w1", "w3")) if leaf in parts), None)
    return [f"{block}.{part}" for part in parts] if parts else [module]


def with_fused_names(modules: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for module in modules for name in (module, *_fused_names(module))))


def tree_pattern(module: str) -> str:
    """A regular expression for a module and all below it. Engines know a layer's experts by the module alone."""
    return rf"{re.escape(module)}(\..*)?$"
