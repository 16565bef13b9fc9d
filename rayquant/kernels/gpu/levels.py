"""Rounding inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def nearest_level(value, step, zero, top):  # type: ignore[no-untyped-def]
    level = tl.minimum(tl.maximum(tl.div_rn(value, step), -zero), top - zero)
    # Adding 1.5 * 2^23 rounds to the nearest whole number, and ties to even, as torch does.
    return (level + 12582912.0) - 12582912.0
