from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    """How a linear is stored and run, as plain data. `quantizer_of` gives the arithmetic that goes with it."""

    bits: int
    group_size: int
    """Columns that share a scale; -1 for a whole row."""
    symmetric: bool
    scale_dtype: str = "bfloat16"
    """The torch dtype of the scales, unless the grid has a type of its own for them."""
    grid: str = "integer"
    """The name of a `Quantizer`."""
    int8_inputs: bool = False
    """Whether the kernel rounds each token of the input to 8 bits."""
    rotations: int = 0
    """The rounds of pairwise rotations that are stored for the input."""

    def __str__(self) -> str:
        if self.grid == "fp8":
            return "FP8 with a scale for each row"
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        activations = ", 8-bit activations" if self.int8_inputs else ""
        return f"{self.bits} bits, group size {self.group_size}, {symmetry}{activations}"

    @property
    def is_integer(self) -> bool:
        return self.grid in ("integer", "qqq")

    @property
    def middle(self) -> int:
        """The zero point of symmetric integers."""
        return 1 << (self.bits - 1)

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == -1 else self.group_size
