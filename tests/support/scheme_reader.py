"""Reading an output with the compressed-tensors library alone."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from outputs import config_of, matches, tensors_of


def quantized_linears(folder):
    """Each one's tensors, by the module's name."""
    modules = {}
    for key, tensor in tensors_of(folder).items():
        module, _, leaf = key.rpartition(".")
        modules.setdefault(module, {})[leaf] = tensor
    return {module: leaves for module, leaves in modules.items() if "weight_scale" in leaves}


def declared_schemes(folder):
    """The library's scheme for each quantized linear."""
    config = QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    groups = config.config_groups.values()
    schemes = {}
    for module in quantized_linears(folder):
        assert not matches(module, config.ignore)
        named = [group for group in groups if matches(module, group.targets)]
        (schemes[module],) = named or [group for group in groups if "Linear" in group.targets]
    return schemes


def decoded_weights(folder):
    schemes = declared_schemes(folder)
    weights = {}
    for module, leaves in quantized_linears(folder).items():
        compressor = BaseCompressor.get_value_from_registry(schemes[module].format)
        weights[f"{module}.weight"] = compressor.decompress(leaves, schemes[module])["weight"].to(torch.bfloat16)
    return weights


def rounded_inputs(inputs, arguments, global_scale=None):
    """[batch, tokens, K]"""
    scale, zero = compute_dynamic_scales_and_zp(inputs, arguments, module=None, global_scale=global_scale)
    return fake_quantize(inputs, scale, zero, arguments, global_scale=global_scale)
