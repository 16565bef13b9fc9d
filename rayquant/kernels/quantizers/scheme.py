from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    """The integer grid that weights are rounded to: `weight = (code - zero) * scale`, with a scale per group."""

    bits: int
    group_size: int
    """Columns that share a scale; -1 for a whole row."""
    symmetric: bool
    scale_dtype: str = "bfloat16"
    """The torch dtype that scales are stored in. They are rounded to it before any code is chosen."""
    fp8: bool = False
    """Whether the codes are E4M3 floats instead, with no zero point. Only plain rounding makes those."""
    int8_inputs: bool = False
    """Whether the kernel rounds each token of the input to 8 bits."""
    two_levels: bool = False
    """Whether group scales only lead to int8 weights, which a scale for each row then multiplies."""
    rotations: int = 0
    """The rounds of pairwise rotations that are stored for the input."""

    def __str__(self) -> str:
        if self.fp8:
            return "FP8 with a scale for each row"
        grid = f"{self.bits} bits, group size {self.group_size}, {'symmetric' if self.symmetric else 'asymmetric'}"
        return grid + ", 8-bit activations" * self.int8_inputs

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric grid."""
        return 1 << (self.bits - 1)

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == -1 else self.group_size
