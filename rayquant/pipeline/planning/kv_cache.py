"""Which modules get scales for an FP8 KV cache."""

from rayquant.errors import RayquantError
from rayquant.methods.recipe import CachedAttention
from rayquant.models.forward.cache_inputs import cache_keyword
from rayquant.pipeline.planning.model_info import ModelInfo

# The engines find the scales under these names alone.
_KNOWN_NAMES = ("self_attn", "mixer")


def cached_attentions(model_info: ModelInfo) -> dict[int, CachedAttention]:
    """By layer. Refuses a model whose scales the engines would miss, since they then take 1 in silence."""
    found = {}
    for index, structure in enumerate(model_info.layers):
        layer = model_info.key_mapper.meta_model.layers[index]
        for name, module in layer.named_modules():
            if not cache_keyword(module):
                continue
            if getattr(module, "is_kv_shared_layer", False):
                raise RayquantError("kv_cache cannot be set for a model whose layers share their keys and values.")
            linear = next((linear for linear in structure.linears if linear.name.startswith(f"{name}.")), None)
            if name not in _KNOWN_NAMES or linear is None:
                raise RayquantError(f"kv_cache cannot be set, since the engines find no scales for a layer's {name}.")
            on_disk = model_info.names.layers[index].module(linear).removesuffix(linear.name.removeprefix(name))
            found[index] = CachedAttention(name, on_disk, is_latent=hasattr(module, "kv_lora_rank"))
    if not found:
        raise RayquantError("kv_cache cannot be set, since no layer of this model caches keys and values.")
    return found
