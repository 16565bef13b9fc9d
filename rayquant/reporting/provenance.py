"""How a checkpoint's codes were made. It is stored with the report, so that an export can say it too."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import yaml

from rayquant.settings import ResultSettings, Settings
from rayquant.version import __version__

_DATA_FLAGS = {"calibration": "--calibration DATA", "eval_text": "--eval-text DATA"}


@dataclass(frozen=True)
class Provenance:
    version: str
    base_model: str | None
    """Its id on the hub, if it was given as one."""
    method: str
    format: str
    """`dense` if nothing was rounded."""
    tensor_parallel: int
    recipe: str
    """YAML that `--config` takes."""
    data_flags: tuple[str, ...]
    """They stand for the data that the recipe does not name, because it is not on the hub."""
    rows: int
    tokens: int
    sampled_tokens: int
    check_origin: str

    @classmethod
    def of(
        cls, settings: Settings, base_model: str | None, lengths: Sequence[int], sampled_tokens: int, check_origin: str
    ) -> Self:
        given = [name for name in _DATA_FLAGS if getattr(settings, name)]
        public = [name for name in given if all(source.is_on_hub for source in getattr(settings, name))]
        # Defaults are spelt out too, since a later version may have others.
        values = settings.model_dump(mode="json", include={*ResultSettings.model_fields, *public}, exclude_none=True)
        return cls(
            version=__version__,
            base_model=base_model,
            method=settings.method,
            format=settings.format if settings.rounding else "dense",
            tensor_parallel=settings.tensor_parallel,
            recipe=yaml.safe_dump(values, sort_keys=False, width=sys.maxsize),
            data_flags=tuple(_DATA_FLAGS[name] for name in given if name not in public),
            rows=len(lengths),
            tokens=sum(lengths),
            sampled_tokens=sampled_tokens,
            check_origin=check_origin,
        )
