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


def _misses_marlin_tiles(output: Output) -> bool:
    """For AWQ, SGLang falls back on slower kernels."""
    needs_tiles = output.is_gptq or output.is_compressed_tensors or output.format == "modelopt"
    return needs_tiles and not all(_fills_tiles(output, shape) for shape in output.shapes)


def _fills_blocks(output: Output, shape: Shape) -> bool:
    """A block of rows must not span two ranks or two fused parts, so only the very last may be partial."""
    rows = [rows // min(output.ranks, most) for rows, most in shape.parts]
    is_last_cut = min(output.ranks, shape.parts[-1][1]) > 1
    return all(count % 128 == 0 for count in (rows if is_last_cut else rows[:-1]))


def _misses_w4afp8_widths(output: Output) -> bool:
    is_w4afp8 = any(scheme.name == "W4AFP8" for scheme in output.expert_schemes)
    widths = (width for shape in output.shapes if shape.is_expert for width in shape.on_rank(output.ranks))
    return is_w4afp8 and any(width % 256 for width in widths)


FP8_BLOCKS = Limit(
    (VLLM, SGLANG),
    "in FP8 blocks, each rank's rows of a linear, and of each part of a fused one, must fill blocks of 128",
    lambda o: not all(_fills_blocks(o, shape) for shape in o.block_shapes),
    remedy="use fewer ranks, FP8_DYNAMIC or floats",
)
W4AFP8_WIDTHS = Limit(
    (VLLM,),
    "in W4AFP8, the hidden size and each rank's slice of an expert must be multiples of 256",
    _misses_w4afp8_widths,
)
MARLIN_TILES = Limit(
    (SGLANG,),
    "except in awq, each rank's slice of a packed linear or expert must fill Marlin's tiles of 64 x 128",
    _misses_marlin_tiles,
)
# Marlin's is last, so that it is the verdict only where other widths would be enough.
WIDTH_LIMITS = (FP8_BLOCKS, W4AFP8_WIDTHS, MARLIN_TILES)
