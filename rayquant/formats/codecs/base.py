"""What a packed format provides."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from rayquant.formats.declaration import Declaration
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Activations, Scheme

Config = Mapping[str, Any]
"""A `quantization_config`."""
Shapes = Mapping[str, tuple[int, ...]]


class Encoder(Protocol):
    """Turns one `Quantized` into tensors, whose names follow the linear's own."""

    def scale_dtype(self, model_dtype: str) -> str: ...

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        """Why a linear of this shape cannot be packed, if it cannot."""

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
        """Also for meta tensors, from which a plan takes its sizes."""

    def describe(self, declared: Declaration) -> dict[str, Any]:
        """The `quantization_config` of config.json. Refuses what the format cannot say."""


class Codec(Encoder, Protocol):
    """Reads them back too."""

    @property
    def CODES(self) -> str:
        """The tensor whose presence marks a linear as packed integers."""

    @property
    def TENSORS(self) -> tuple[str, ...]:
        """Every tensor that may stand in for such a linear's weight."""

    def decode(self, tensors: Mapping[str, Tensor], config: Config) -> Quantized:
        """Packed integers. `scaled_floats` reads the other grids, whoever wrote them."""

    def shape(self, shapes: Shapes, config: Config) -> tuple[int, int]:
        """A linear's rows and columns, from the shapes of its tensors."""

    def bits_of(self, codes: tuple[int, ...], columns: int) -> int:
        """From the shape of the tensor of codes."""

    def scheme_of(self, module: str, config: Config) -> Scheme:
        """What the config declares for a linear of packed integers."""

    def activations(self, module: str, config: Config) -> Activations | None:
        """What it declares that any quantized linear's input is rounded to."""
