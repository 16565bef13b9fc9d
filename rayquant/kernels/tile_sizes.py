"""How finely work is cut. A CPU wants pieces that stay in its cache, and an accelerator few, large launches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TileSizes:
    batch_tokens: int
    """Of one forward pass."""
    waiting_copies: int
    """Of its hidden state, that a token has while its shard group waits for the experts."""
    group_experts: int
    group_weights: int
    """The most that are solved as one batch. An accelerator takes as many launches for a group as for one expert."""
    groups_per_read: int
    """How many groups of experts a forward pass holds at once."""
    hessian_columns: int
    """Of a stripe of a Hessian's upper triangle."""
    triangular_columns: int
    """Of a block of a triangular solve."""
    chunk_elements: int
    """For elementwise work that passes over the same values several times."""
    decoded_weights: int
    """That a packed linear holds as floats at once."""
    logit_positions: int
    logit_words: int
    """These two bound the float32 logits that exist at once."""


_CPU = TileSizes(
    batch_tokens=2048,
    waiting_copies=10,
    group_experts=4,
    group_weights=96 << 20,
    groups_per_read=1,
    hessian_columns=256,
    triangular_columns=128,
    chunk_elements=1 << 18,
    decoded_weights=1 << 21,
    logit_positions=256,
    logit_words=2048,
)
_ACCELERATOR = TileSizes(
    batch_tokens=16384,
    waiting_copies=8,
    group_experts=32,
    group_weights=352 << 20,
    groups_per_read=3,
    hessian_columns=2048,
    triangular_columns=512,
    chunk_elements=1 << 27,
    decoded_weights=1 << 26,
    logit_positions=2048,
    logit_words=32768,
)


def tile_sizes(device_type: str) -> TileSizes:
    return _CPU if device_type == "cpu" else _ACCELERATOR
