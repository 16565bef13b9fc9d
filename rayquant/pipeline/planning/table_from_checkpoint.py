"""A table of modules for `export`: the linears that a checkpoint has packed, with the schemes that they keep."""

from collections import Counter
from collections.abc import Mapping

from rayquant.errors import RayquantError
from rayquant.formats import adapter
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.recipe import ModuleRecipe
from rayquant.pipeline.planning.family_rules import must_stay_float
from rayquant.pipeline.planning.model_info import ModelInfo
from rayquant.pipeline.planning.module_table import ModuleRow, ModuleTable
from rayquant.pipeline.planning.table_checks import check_fused, check_shapes
from rayquant.settings import Settings


def table_from_checkpoint(settings: Settings, model_info: ModelInfo, schemes: Mapping[str, Scheme]) -> ModuleTable:
    """Linears that an engine needs as floats are decoded, unless an adapter has a part in them."""
    has_adapter = any(adapter.DOWN in weight.pieces for weight in model_info.checkpoint.weights.values())
    if not has_adapter:
        schemes = {
            module: scheme
            for module, scheme in schemes.items()
            if not must_stay_float(settings, model_info, module, scheme.grid)
        }
    if not schemes:
        raise RayquantError("The engines need all of the checkpoint's packed linears as floats; export it as dense.")
    # An extra layer with nothing packed in it is no part of the table.
    roots = {None, *(model_info.extra_layers.get(module) for module in schemes)}
    every = model_info.candidates(extra_layers=True)
    linears = {module: linear for module, linear in every.items() if model_info.extra_layers.get(module) in roots}
    linears |= {
        matrix.module: model_info.candidate_of(matrix)
        for matrix in model_info.embedding_and_head
        if matrix.module in schemes
    }
    if unknown := schemes.keys() - linears.keys():
        raise RayquantError(f"{min(unknown)} is packed but is no linear of the text model, so only dense can take it.")

    rows = {
        module: ModuleRow(linear, ModuleRecipe("rtn", schemes[module]) if module in schemes else "float")
        for module, linear in linears.items()
    }
    commonest = Counter(schemes.values()).most_common(1)[0][0]
    table = ModuleTable(settings, model_info, rows, commonest, has_adapter)
    check_shapes(table)
    check_fused(table, "The checkpoint treats")
    return table
