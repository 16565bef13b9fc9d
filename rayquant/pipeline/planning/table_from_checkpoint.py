"""A table of modules for `export`: the linears that a checkpoint has packed, with the schemes that they keep."""

from collections import Counter
from collections.abc import Mapping

from rayquant.errors import RayquantError
from rayquant.formats import adapter
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.recipe import ModuleRecipe
from rayquant.pipeline.planning.family_rules import must_stay_float
from rayquant.pipeline.planning.model_info import ModelFacts
from rayquant.pipeline.planning.module_table import ModuleRow, ModuleTable
from rayquant.pipeline.planning.table_checks import check_fused, check_shapes
from rayquant.settings import Settings


def table_from_checkpoint(settings: Settings, facts: ModelFacts, schemes: Mapping[str, Scheme]) -> ModuleTable:
    """Linears that an engine needs as floats are decoded, unless an adapter has a part in them."""
    has_adapter = any(adapter.DOWN in weight.pieces for weight in facts.checkpoint.weights.values())
    if not has_adapter:
        schemes = {module: scheme for module, scheme in schemes.items() if not must_stay_float(settings, facts, module)}
    if not schemes:
        raise RayquantError("The engines need all of the checkpoint's packed linears as floats; export it as dense.")
    # An extra layer with nothing packed in it is no part of the table.
    roots = {None, *(facts.extra_layers.get(module) for module in schemes)}
    every = facts.candidates(extra_layers=True)
    linears = {module: linear for module, linear in every.items() if facts.extra_layers.get(module) in roots}
    linears |= {end.module: facts.end_candidate(end) for end in facts.ends if end.module in schemes}
    if unknown := schemes.keys() - linears.keys():
        raise RayquantError(f"{min(unknown)} is packed but is no linear of the text model, so only dense can take it.")

    rows = {
        module: ModuleRow(linear, ModuleRecipe("rtn", schemes[module]) if module in schemes else "float")
        for module, linear in linears.items()
    }
    commonest = Counter(schemes.values()).most_common(1)[0][0]
    table = ModuleTable(settings, facts, rows, commonest, has_adapter)
    check_shapes(table)
    check_fused(table, "The checkpoint treats")
    return table
