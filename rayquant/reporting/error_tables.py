"""The report's rows, gathered by layer and module, and by layer and expert."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from rayquant.events import LinearRecord


def errors_by_module(records: Iterable[LinearRecord]) -> dict[str, dict[int, float]]:
    """By a module's name within its layer, and then by layer. Experts are averaged."""
    errors: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        within_layer = re.split(r"\.\d+\.", record.module, maxsplit=1)[-1]
        errors[re.sub(r"\.\d+\.", ".*.", within_layer)][record.layer].append(record.error)
    return {module: {layer: fmean(own) for layer, own in layers.items()} for module, layers in errors.items()}


def tokens_by_expert(records: Iterable[LinearRecord]) -> dict[int, dict[int, int]]:
    """By layer, and then by expert. Layers that were not calibrated are left out."""
    tokens: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for record in records:
        if record.expert is not None:
            tokens[record.layer][record.expert] = record.tokens
    return {layer: tokens[layer] for layer in sorted(tokens) if any(tokens[layer].values())}
