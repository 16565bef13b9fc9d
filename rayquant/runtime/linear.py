"""The one linear for all formats."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rayquant.kernels.quantizers.activations import InputRounding
from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.runtime.weights import PackedWeight


class PackedLinear(nn.Module):
    """Gradients pass to the input, the bias and the adapter."""

    like: Tensor

    def __init__(
        self,
        packed: PackedWeight,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        adapter: LowRank | None = None,
        input_rounding: InputRounding | None = None,
    ) -> None:
        super().__init__()
        self.packed = packed
        self.out_features = packed.rows
        self.in_features = packed.columns
        self.input_rounding = input_rounding
        # Empty, and there so that casting the model changes the dtype of `weight`.
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=packed.words.device), persistent=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.lora_A = nn.Parameter(adapter.down) if adapter else None
        self.lora_B = nn.Parameter(adapter.up) if adapter else None

    @property
    def weight(self) -> Tensor:
        """Decoded anew on each use, for the few families that read a linear's weight instead of calling it."""
        weight = self.packed.decoded(slice(0, self.out_features), self.like.dtype)
        weight = self.packed.rotation.undone(weight) if self.packed.rotation else weight
        return weight if self.lora_A is None or self.lora_B is None else weight + self.lora_B @ self.lora_A

    def forward(self, inputs: Tensor) -> Tensor:
        return self.project(inputs, slice(0, self.out_features))

    def project(self, inputs: Tensor, rows: slice) -> Tensor:
        flat = inputs.reshape(-1, self.in_features)
        taken = self.input_rounding(flat) if self.input_rounding else flat
        taken = self.packed.rotation(taken) if self.packed.rotation else taken
        needs_gradient = taken.requires_grad and torch.is_grad_enabled()
        outputs = _Product.apply(taken, self.packed, rows) if needs_gradient else self.packed.product(taken, rows)
        if (bias := self.bias) is not None:
            outputs = outputs + bias[rows].to(flat.dtype)
        if self.lora_A is not None and self.lora_B is not None:
            outputs = outputs + linear(linear(flat, self.lora_A.to(flat.dtype)), self.lora_B[rows].to(flat.dtype))
        return outputs.reshape(*inputs.shape[:-1], rows.stop - rows.start)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class _Product(torch.autograd.Function):
    """Decodes the weight again on the way back, instead of keeping it."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: PackedWeight, rows: slice) -> Tensor:
        context.weight = weight
        context.rows = rows
        return weight.product(inputs, rows).contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight = context.weight
        first = context.rows.start
        total = gradient.new_zeros(len(gradient), weight.columns, dtype=torch.float32)
        for chunk in weight.chunks(context.rows):
            total += gradient[:, chunk.start - first : chunk.stop - first] @ weight.decoded(chunk, gradient.dtype)
        return total.to(gradient.dtype), None, None
