from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs import awq, compressed_tensors, gptq, paroquant, qqq
from rayquant.formats.declaration import Declaration
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme


class Format(Protocol):
    """What a packed format provides. Tensor names follow the linear's own."""

    @property
    def CODES(self) -> str:
        """The tensor whose presence marks a linear as packed."""

    @property
    def TENSORS(self) -> tuple[str, ...]:
        """Every tensor that may stand in for a linear's weight."""

    def scale_dtype(self, model_dtype: str) -> str: ...

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        """Why a linear of this shape cannot be packed, if it cannot."""

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]: ...

    def decode(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Quantized: ...

    def shape(self, shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> tuple[int, int]:
        """A linear's rows and columns, from the shapes of its tensors."""

    def bits_of(self, codes: tuple[int, ...], columns: int) -> int:
        """From the shape of the tensor of codes."""

    def scheme_of(self, module: str, config: Mapping[str, Any]) -> Scheme:
        """What the config declares for a packed linear."""

    def rounds_inputs(self, module: str, config: Mapping[str, Any]) -> bool:
        """Whether it declares int8 activations for it."""

    def describe(self, declared: Declaration) -> dict[str, Any]:
        """The `quantization_config` of config.json. Refuses what the format cannot say."""


# By the names that users give.
FORMATS: dict[str, Format] = {
    "compressed-tensors": compressed_tensors,
    "compressed-tensors-fp8": compressed_tensors,
    "gptq": gptq.Gptq(gptq.V1),
    "gptq-v2": gptq.Gptq(gptq.V2),
    "awq": awq.Gemm("gemm"),
    "awq-gemv": awq.Gemv("gemv"),
    "awq-gemv-fast": awq.GemvFast("gemv_fast"),
    "llm-awq": awq.GemvFast("llm-awq", "scaled_zeros"),
    "paroquant": paroquant.ParoQuant("gemm"),
    "qqq": qqq,
}
_NAMES = {
    "gptq": {gptq.V1: "gptq", gptq.V2: "gptq-v2"},
    "awq": {"gemm": "awq", "gemv": "awq-gemv", "gemv_fast": "awq-gemv-fast", "llm-awq": "llm-awq"},
}


def format_of(config: Mapping[str, Any]) -> Format | None:
    """The reader of a `quantization_config`'s packed integers, or None if its method has none."""
    if (method := config.get("quant_method", "")) not in _NAMES:
        return FORMATS[method] if method in ("compressed-tensors", "paroquant", "qqq") else None
    version = (gptq if method == "gptq" else awq).version_of(config)
    if version not in _NAMES[method]:
        raise RayquantError(f"it has the {method} layout {version}, and only {', '.join(_NAMES[method])} are read.")
    return FORMATS[_NAMES[method][version]]


def blank_tensors(layout: Format, rows: int, columns: int, scheme: Scheme) -> dict[str, Tensor]:
    """A packed linear's tensors, with shapes and no values."""
    return layout.encode(quantizer_of(scheme).blank(rows, columns), scheme)
