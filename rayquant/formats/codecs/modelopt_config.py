"""What the config of a checkpoint from NVIDIA's ModelOpt says of its activations. `scaled_floats` reads its weights."""

from rayquant.formats.codecs.base import Config
from rayquant.kernels.quantizers.scheme import Activations

METHODS = ("modelopt", "modelopt_fp4", "modelopt_mixed")
CONFIG_FILE = "hf_quant_config.json"
_ACTIVATIONS: dict[str, Activations] = {"NVFP4": "nvfp4", "FP8_PER_CHANNEL_PER_TOKEN": "fp8"}


def from_config_file(content: Config) -> dict[str, object]:
    """As a `quantization_config`, which older checkpoints lack."""
    return {"quant_method": METHODS[0], **content.get("quantization", {})}


def activations(module: str, config: Config) -> Activations | None:
    settings = config.get("quantization") or config
    algorithm = settings.get("quant_algo")
    if algorithm == "MIXED_PRECISION":
        layers = settings.get("quantized_layers", {})
        # A layer's routed experts may be listed as one module.
        own = layers.get(module) or layers.get(module.rsplit(".", 2)[0], {})
        algorithm = own.get("quant_algo")
    return _ACTIVATIONS.get(algorithm or "")
