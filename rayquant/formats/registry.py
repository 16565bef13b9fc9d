from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from rayquant.formats import awq, compressed_tensors, gptq
from rayquant.formats.declaration import Declaration
from rayquant.kernels.quantized import Quantized
from rayquant.kernels.scheme import Scheme


class Format(Protocol):
    """What the module of a packed format provides. Tensor names follow the linear's own."""

    @property
    def CODES(self) -> str:
        """The tensor whose presence marks a linear as packed."""

    @property
    def TENSORS(self) -> tuple[str, ...]:
        """Every tensor that may stand in for a linear's weight."""

    def scale_dtype(self, model_dtype: str) -> str: ...

    def obstacle(self, bits: int, rows: int, columns: int) -> str | None:
        """Why a linear of this shape cannot be packed, if it cannot."""

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]: ...

    def decode(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Quantized: ...

    def shape(self, shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> tuple[int, int]:
        """A linear's rows and columns, from the shapes of its tensors."""

    def describe(self, declared: Declaration) -> dict[str, Any]:
        """The `quantization_config` of config.json. Refuses what the format cannot say."""


# Keyed by the config's `quant_method`.
FORMATS: dict[str, Format] = {"compressed-tensors": compressed_tensors, "awq": awq, "gptq": gptq}
