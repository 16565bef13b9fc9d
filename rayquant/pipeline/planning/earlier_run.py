"""What a stored job has settled, which a resume must keep to even where a new job would choose otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class EarlierRun:
    digests: Mapping[str, str] = field(default_factory=dict)
    """The `data` of its identity. Empty for a new job."""
    model_dtype: str | None = None
    """Of its plan. The scales of its committed layers have this dtype."""
    has_samples: bool = False
    """Whether it has stored the rows that the model wrote."""
