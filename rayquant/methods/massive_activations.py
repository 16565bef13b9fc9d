"""Keep a few tokens from deciding a whole solve.

The first token of a row is an attention sink, whose activations can be a thousand times those of the others. Norms
divide that size out again, so its errors matter far less than their squares say.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

# As multiples of the median token's.
_LARGEST_INPUT = 32.0
_LARGEST_ERROR = 4.0


def input_limit(inputs: Tensor) -> Tensor:
    """The largest norm that a token's inputs count with, going by these [tokens, K]."""
    return _LARGEST_INPUT * _norms(inputs).median()


def token_weights(inputs: Tensor, limit: Tensor) -> Tensor:
    """[tokens, 1]: the factors that bring each row within `limit`."""
    norms = _norms(inputs)
    return (limit / norms).where(norms > limit, 1.0).to(inputs.dtype)


def limited(inputs: Tensor) -> Tensor:
    """`inputs` [tokens, K] as they count, where nothing else has to be weighted along with them."""
    return inputs * token_weights(inputs, input_limit(inputs))


def clipped_(errors: Tensor) -> Tensor:
    """The residual stream's errors [tokens, H], as far as a linear should try to make up for them."""
    return errors.mul_(token_weights(errors, _LARGEST_ERROR * _norms(errors).median()))


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    return norms
