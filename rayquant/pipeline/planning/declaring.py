"""What an output's config must declare: each module's scheme, under every name that a loader knows it by."""

import re
from dataclasses import replace

from rayquant.formats.declaration import Declaration
from rayquant.formats.engines.families import UNFUSING_NAME, shared_and_routed_schemes
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.pipeline.planning.engine_names import spellings
from rayquant.pipeline.planning.model_info import EmbeddingOrHead, module_of
from rayquant.pipeline.planning.module_table import ModuleTable
from rayquant.pipeline.planning.output_tensors import OutputTensors

_ROUTED_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.\d+\.\w+")


def declaration_of(tensors: OutputTensors) -> Declaration:
    table = tensors.modules
    linears: dict[str, Scheme] = {}
    experts: dict[str, Scheme] = {}
    for module, module_recipe in table.quantized.items():
        if prefix := table.candidates[module].experts:
            experts[prefix] = module_recipe.scheme
        else:
            linears |= dict.fromkeys(_names(table, module), module_recipe.scheme)

    def if_quantized(matrix: EmbeddingOrHead) -> list[str]:
        return _names(table, matrix.module) if matrix in table.embedding_and_head_schemes else []

    embedding, head = table.model_info.embedding_and_head
    trees = _float_trees(table)
    declaration = Declaration(
        table.scheme,
        linears,
        experts,
        floats=sorted(_float_linears(tensors, trees)),
        float_trees=sorted({name for tree in trees for name in _tree_names(table, tree)}),
        fp8=list(tensors.fp8_blocks),
        fp8_block=next(iter(tensors.fp8_blocks.values()), Declaration.fp8_block),
        head=if_quantized(head),
        embedding=if_quantized(embedding),
        kv_cache=bool(table.cached_attentions),
    )
    if _must_unfuse_shared_experts(table, declaration):
        return replace(declaration, floats=[*declaration.floats, UNFUSING_NAME])
    return declaration


def _must_unfuse_shared_experts(table: ModuleTable, declaration: Declaration) -> bool:
    if not (table.family.may_fuse_shared and table.settings.format.startswith("compressed-tensors")):
        return False
    pairs = shared_and_routed_schemes(declaration, table.moe_blocks)
    return any(shared and routed and shared != routed for shared, routed in pairs)


def _names(table: ModuleTable, module: str) -> list[str]:
    return spellings(table.model_info, module, taken=table.rows)


def _float_trees(table: ModuleTable) -> set[str]:
    """A layer's experts, or an extra layer, with nothing quantized in it."""
    experts = {table.candidates[module].experts for module in table.kept} - {""}
    extra_layers = table.model_info.extra_layers
    quantized_roots = {extra_layers.get(module) for module in table.quantized}
    return experts | (table.model_info.extra_roots - quantized_roots)


def _tree_names(table: ModuleTable, tree: str) -> list[str]:
    if tree not in table.model_info.extra_roots:
        return _names(table, tree)
    draft = table.family.draft_layer
    is_own_name = draft and table.model_info.layer_of(draft) is None
    return [tree, draft] if is_own_name else [tree]


def _float_linears(tensors: OutputTensors, trees: set[str]) -> set[str]:
    """Every module outside those trees that a loader could take for a linear, and that stays float."""
    table = tensors.modules
    model_info = table.model_info
    meta_model = model_info.key_mapper.meta_model
    embedding = f"{meta_model.embedding_name}.weight"
    names = {meta_model.head_name, *model_info.unsolved_linears} - {
        module_of(matrix.name) for matrix in table.embedding_and_head_schemes
    }
    for key in (*tensors.passed, *tensors.decoded):
        module = module_of(key)
        is_matrix = key.endswith(".weight") and len(tensors.weights[key].shape) == 2
        if not is_matrix or key in (embedding, model_info.names.non_layer[embedding]) or module in tensors.fp8_blocks:
            continue
        routed = _ROUTED_EXPERT.fullmatch(module)
        is_in_tree = (routed and routed["experts"] in trees) or model_info.extra_layers.get(module) in trees
        if not is_in_tree:
            names.update(_names(table, module))
    return names
