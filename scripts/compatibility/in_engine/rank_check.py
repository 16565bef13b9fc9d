"""One rank of an engine loads a checkpoint and its dense export, and the two models are compared."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import parameters
from torch import Tensor, nn

Weights = Iterable[tuple[str, Tensor]]


class Loader(Protocol):
    """An engine's loader for one checkpoint, with the model that it built."""

    model: nn.Module

    def load(self, watch: Callable[[Weights], Weights]) -> None: ...


def check_rank(build: Callable[[str, bool], Loader], trial: dict) -> dict:
    """`build` takes a folder, and whether the model is the draft. It is called for the quantized one first."""
    taken: set[str] = set()
    dense_taken: set[str] = set()
    faults = []
    for is_draft in (False, True) if trial["has_draft"] else (False,):
        prefix = "the draft: " if is_draft else ""
        failure = None
        try:
            quantized = _loaded(build(trial["checkpoint"], is_draft), taken)
        except Exception as error:
            failure = _shown(error)
        try:
            dense = _loaded(build(trial["dense"], is_draft), dense_taken)
        except Exception as error:
            return {"faults": faults, "unchecked": prefix + _shown(error)}
        if failure:
            return {"faults": faults, "error": prefix + failure}
        faults += [prefix + fault for fault in parameters.faults(quantized, dense)]
    return {"faults": faults, "taken": sorted(taken), "dense_taken": sorted(dense_taken)}


def _loaded(loader: Loader, taken: set[str]) -> nn.Module:
    def watch(weights: Weights) -> Iterator[tuple[str, Tensor]]:
        return parameters.traced(weights, taken)

    parameters.mark_unwritten(loader.model)
    loader.load(watch)
    return loader.model


def _shown(error: Exception) -> str:
    traceback.print_exc()
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
