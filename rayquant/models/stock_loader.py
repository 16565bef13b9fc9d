"""What transformers' own loader can do with a family once its linears are packed."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from rayquant.models.skeleton import Skeleton
from rayquant.models.structure import LayerStructure


def needs_float_weights(skeleton: Skeleton, structures: Sequence[LayerStructure]) -> bool:
    """The loader runs the family's initialisation on every module, and some reach for a packed linear's `weight`."""
    models = (one for one in skeleton.model.modules() if isinstance(one, PreTrainedModel))
    *_, owner = (one for one in models if skeleton.layers in one.modules())
    for structure, index in {structure: index for index, structure in enumerate(structures)}.items():
        layer = skeleton.blank_layer(index)
        for linear in structure.linears:
            del layer.get_submodule(linear.name).weight
        try:
            layer.apply(owner._init_weights)
        except AttributeError:
            return True
    return False
