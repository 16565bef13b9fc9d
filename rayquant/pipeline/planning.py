"""From settings and a model's facts to a plan. Whatever can be refused is refused here."""

import math
from collections.abc import Iterator, Mapping, Sequence

from rayquant.errors import RayquantError
from rayquant.formats.registry import FORMATS
from rayquant.kernels.scheme import Scheme
from rayquant.pipeline.job_data import JobData
from rayquant.pipeline.model_facts import ModelFacts
from rayquant.pipeline.source import Source
from rayquant.plan import Execution, Recipe
from rayquant.settings import GROUP_SIZES, Settings

_DEFAULT_GROUP_SIZES = (128, 64, 32)


def make_recipe(settings: Settings, facts: ModelFacts, tokens: int) -> Recipe:
    shapes, layout = facts.linear_shapes(), FORMATS[settings.format]
    for module, (rows, columns) in shapes.items():
        if obstacle := layout.obstacle(settings.bits, rows, columns):
            raise RayquantError(f"The {settings.format} format cannot hold {module}: {obstacle}.")
    group_size = _group_size(settings.group_size, shapes)
    least = settings.min_expert_tokens
    return Recipe(
        method=settings.method,
        format=settings.format,
        scheme=Scheme(settings.bits, group_size, not settings.asymmetric, layout.scale_dtype(facts.dtype)),
        damping=settings.damping,
        min_expert_tokens=max(1, math.ceil(least * tokens if least < 1 else least)),
        max_expert_tokens=settings.max_expert_tokens,
        rounding=settings.rounding,
        seed=settings.seed,
    )


def quantization_config(recipe: Recipe, source: Source, facts: ModelFacts) -> dict | None:
    return FORMATS[recipe.format].describe(recipe.scheme, _float_modules(source, facts)) if recipe.rounding else None


def headline(recipe: Recipe, execution: Execution, data: JobData, workers: int) -> str:
    scheme = recipe.scheme
    kind = "self-sampled rows" if data.is_sampled else "rows"
    rows = f" on {len(data.lengths):,} {kind} ({sum(data.lengths):,} tokens)" if data.lengths else ""
    return (
        f"{recipe.method}{rows}: {scheme.bits} bits, group size {scheme.group_size}, "
        f"{'symmetric' if scheme.symmetric else 'asymmetric'}, {recipe.format} format; "
        f"{workers} x {execution.hardware.processor}."
    )


def cautions(recipe: Recipe, source: Source, facts: ModelFacts, data: JobData) -> Iterator[str]:
    """What the user would otherwise find out only after the job."""
    if not data.check_origin:
        yield "With no data the result is not checked against the source; pass --eval-text FILE for that."
    if unread := source.unread_weights():
        yield f"Not copied, because the model's index does not list them: {', '.join(unread)}."
    if skipped := sorted({name for layer in facts.layers for name in layer.skipped}):
        yield f"These linears stay float, because their input cannot be observed: {', '.join(skipped)}."
    scheme, experts = recipe.scheme, next((names.experts for names in facts.names.layers if names.experts), None)
    if recipe.format == "gptq" and not (scheme.symmetric and scheme.bits in (4, 8)):
        yield "vLLM and SGLang load the gptq format only with symmetric 4 or 8 bits."
    if recipe.format == "compressed-tensors" and scheme.bits < 4:
        yield f"SGLang does not load {scheme.bits}-bit weights."
    if experts and (recipe.format != "compressed-tensors" or not facts.namer.stock_loader_stacks(experts)):
        what = "this family's" if recipe.format == "compressed-tensors" else f"{recipe.format}-format"
        yield f"Do not load the result with transformers, which replaces {what} quantized experts with random ones."
    elif experts and not scheme.symmetric:
        yield "transformers does not load asymmetric experts."
    if experts and recipe.format != "compressed-tensors" and experts.projections[-1] != "down_proj":
        yield "Do not load it with GPTQModel either, which expects other names for these experts than the engines do."


def _group_size(asked: int | None, shapes: Mapping[str, tuple[int, int]]) -> int:
    common = math.gcd(*(columns for _, columns in shapes.values()))
    for size in _DEFAULT_GROUP_SIZES if asked is None else [asked]:
        if size == -1 or common % size == 0:
            return size
    misfits = [(module, columns) for module, (_, columns) in shapes.items() if columns % size]
    fitting: Sequence[int] = [*(size for size in GROUP_SIZES if common % size == 0), -1]
    raise RayquantError(
        f"A group size of {size} does not divide the {misfits[0][1]} columns of {misfits[0][0]}"
        f"{f' and does not fit {len(misfits) - 1} more linears' if misfits[1:] else ''}; "
        f"the sizes that fit are {', '.join(map(str, fitting))}."
    )


def _float_modules(source: Source, facts: ModelFacts) -> list[str]:
    """Every module that a loader could take for a linear and that stays float, under its name on disk and in memory."""
    replaced, skeleton = facts.replaced_keys(), facts.namer.skeleton
    keys = [key for key, entry in source.entries.items() if len(entry.shape) == 2 and key not in replaced]
    names = {name for key in keys for name in (key, facts.namer.name_of(key)[0]) if name.endswith(".weight")}
    embedding = f"{skeleton.embedding_name}.weight"
    names -= {embedding, facts.names.outer[embedding]}
    return sorted({skeleton.head_name, *(name.removesuffix(".weight") for name in names)})
