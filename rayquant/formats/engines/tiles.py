"""The widths that the engines' kernels need of each rank's slice of a linear."""

from rayquant.formats.engines.output import SGLANG, Limit, Output, Shape


def _fills_tiles(output: Output, shape: Shape) -> bool:
    """SGLang pads only the rows of compressed-tensors linears, to a multiple of 64."""
    rows, columns = shape.on_rank(output.ranks)
    if shape.is_expert:
        return rows % 128 == columns % 64 == 0
    if output.is_gptq:
        return rows % 64 == columns % 128 == 0
    return columns % 64 == 0 and 0 in (columns % 128, (rows + -rows % 64) % 128)


MARLIN_TILES = Limit(
    (SGLANG,),
    "in compressed-tensors and gptq, each rank's slice of a linear or expert must fill Marlin's tiles of 64 x 128",
    # For AWQ it falls back on slower kernels.
    lambda o: (o.is_gptq or o.is_compressed_tensors) and not all(_fills_tiles(o, shape) for shape in o.shapes),
)
