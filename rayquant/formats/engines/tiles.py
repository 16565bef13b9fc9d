"""The widths that the engines' kernels need of each rank's slice of a linear."""

from rayquant.formats.engines.output import SGLANG, VLLM, Limit, Output, Shape


def _fills_tiles(output: Output, shape: Shape) -> bool:
    """SGLang pads only the rows of compressed-tensors linears, to a multiple of 64."""
    rows, columns = shape.on_rank(output.ranks)
    if shape.is_expert:
        return rows % 128 == columns % 64 == 0
    if output.is_gptq:
        return rows % 64 == columns % 128 == 0
    return columns % 64 == 0 and 0 in (columns % 128, (rows + -rows % 64) % 128)


def _fills_blocks(output: Output, shape: Shape) -> bool:
    """A block of rows must not span two ranks or two fused parts, so only the very last may be partial."""
    rows = [rows // min(output.ranks, most) for rows, most in shape.parts]
    is_last_cut = min(output.ranks, shape.parts[-1][1]) > 1
    return all(count % 128 == 0 for count in (rows if is_last_cut else rows[:-1]))


FP8_BLOCKS = Limit(
    (VLLM, SGLANG),
    "in FP8_BLOCK, each rank's rows of a linear, and of each part of a fused one, must fill blocks of 128",
    lambda o: not all(_fills_blocks(o, shape) for shape in o.block_shapes),
    remedy="use FP8_DYNAMIC",
)
MARLIN_TILES = Limit(
    (SGLANG,),
    "in compressed-tensors and gptq, each rank's slice of a linear or expert must fill Marlin's tiles of 64 x 128",
    # For AWQ it falls back on slower kernels.
    lambda o: (o.is_gptq or o.is_compressed_tensors) and not all(_fills_tiles(o, shape) for shape in o.shapes),
)
