"""Tensors' names as training wrappers leave them."""

from collections.abc import Iterable, Mapping

# torch.compile, FSDP and activation checkpointing put these anywhere in a name.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_DATA_PARALLEL_PREFIX = "module."


def unwrapped[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Under the model's own names, unless two would then have the same."""
    names = [".".join(part for part in key.split(".") if part not in _WRAPPERS) for key in tensors]
    if all(name.startswith(_DATA_PARALLEL_PREFIX) for name in names):
        names = [name.removeprefix(_DATA_PARALLEL_PREFIX) for name in names]
    renamed = dict(zip(names, tensors.values(), strict=True))
    return renamed if len(renamed) == len(tensors) else dict(tensors)


def nearest_first(keys: Iterable[str], name: str) -> list[str]:
    """By how many parts of `name` they have, and then by how few others."""
    wanted = set(name.split("."))

    def distance(key: str) -> tuple[int, int]:
        parts = set(key.split("."))
        return -len(parts & wanted), len(parts - wanted)

    return sorted(keys, key=distance)
