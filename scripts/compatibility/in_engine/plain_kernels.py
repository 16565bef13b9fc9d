"""Plain torch kernels for quantized weights, the same on every CPU. They round no activations.

Reading the config, choosing each module's scheme, naming, fusing, loading and routing all stay vLLM's.
"""

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, int4_emulation_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms.interface import PlatformEnum

# Constants of gpt-oss, which vLLM's kernels have built in as well.
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702
SYMMETRIC_GPTQ_ZEROS = 0x77777777


class PlainLinear:
    @classmethod
    def is_supported(cls, *_: object) -> tuple[bool, None]:
        return True, None

    can_implement = is_supported

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    def apply_weights(self, layer, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, layer.decoded, bias)


class PlainIntegers(PlainLinear, linear.MPLinearKernel):
    def process_weights_after_loading(self, layer) -> None:
        words, scales, zeros = self._get_weight_params(layer)[:3]
        kind = self.config.weight_type

        def rows_first(parameter, values: Tensor) -> Tensor:
            return values if parameter.output_dim == 0 else values.T

        def unpacked(parameter) -> Tensor:
            return rows_first(parameter, unpack_quantized_values_into_int32(parameter.data, kind, parameter.packed_dim))

        steps = rows_first(scales, scales.data).float()[..., None]
        middle = unpacked(zeros)[..., None] if self.config.zero_points else kind.bias
        groups = unpacked(words).unflatten(1, (steps.shape[1], -1))
        layer.decoded = ((groups - middle) * steps).flatten(1).to(self.config.act_type)


class PlainFp8(PlainLinear):
    def __init__(self, config, **_: object) -> None:
        self.config = config

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer) -> None:
        scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        if block := layer.weight_block_size:
            rows, columns = (torch.arange(size) // step for size, step in zip(layer.weight.shape, block, strict=True))
            weight = layer.weight.float() * scales[rows[:, None], columns]
        else:
            weight = layer.weight.float().T * scales.reshape(-1, 1)
        layer.decoded = weight.to(self.config.out_dtype)


def _swiglu_oai(first: Tensor) -> Tensor:
    gate = first[:, ::2].clamp(max=SWIGLU_LIMIT)
    up = first[:, 1::2].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return (up + 1) * gate * torch.sigmoid(SWIGLU_ALPHA * gate)


def _swiglu(first: Tensor) -> Tensor:
    gate, up = first.chunk(2, -1)
    return functional.silu(gate) * up


ACTIVATIONS = {
    MoEActivation.SILU: _swiglu,
    MoEActivation.SWIGLUOAI: _swiglu_oai,
    MoEActivation.RELU2_NO_MUL: lambda first: functional.relu(first).square(),
}


class PlainExperts(cpu_moe.CPUUnquantizedExperts):
    """For experts that are floats, or that vLLM's own emulation has decoded."""

    @staticmethod
    def is_supported_config(_, config, *__: object) -> tuple[bool, str]:
        return config.activation in ACTIVATIONS, f"there is no plain kernel for {config.activation}"

    def process_weights_after_loading(self, layer) -> None:
        pass

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options) -> None:
        # vLLM has already weighted the inputs for a family that does so.
        weights = torch.ones_like(topk_weights) if options["apply_router_weight_on_input"] else topk_weights
        biases = self.w1_bias, self.w2_bias
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            tokens, slots = torch.where(topk_ids == expert)
            first_bias, last_bias = (None if bias is None else bias[expert] for bias in biases)
            inner = ACTIVATIONS[activation](functional.linear(hidden_states[tokens], w1[expert], first_bias))
            outputs = functional.linear(inner, w2[expert], last_bias)
            total.index_add_(0, tokens, outputs * weights[tokens, slots, None].float())
        output.copy_(total)


def _without_symmetric_zeros(decode):
    """The gptq format stores each zero point less one. Marlin never reads those, but vLLM's emulation would."""

    def decode_as_marlin(words: Tensor, scales: Tensor, zeros: Tensor | None, **options) -> Tensor:
        is_symmetric = zeros is None or (zeros == SYMMETRIC_GPTQ_ZEROS).all()
        return decode(words, scales, None if is_symmetric else zeros, **options)

    return decode_as_marlin


def register() -> None:
    # vLLM would choose some of its own even on a processor that they are not built for.
    linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [PlainIntegers]
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [PlainFp8]
    linear._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.CPU].append(PlainFp8)
    # The CPU's own kernels for 4-bit experts need Intel's AMX or AMD's zentorch, and round activations.
    int4_emulation_moe.Int4EmulationTritonExperts = PlainExperts
    int_wna16._unpack_and_dequant_int4_gptq = _without_symmetric_zeros(int_wna16._unpack_and_dequant_int4_gptq)
    int_wna16._get_priority_backends = lambda: [int_wna16.WNA16MoEBackend.EMULATION]
