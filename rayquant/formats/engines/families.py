"""What the engines' own code for a family needs, beyond what a format and a scheme decide."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayquant.formats.engines.output import SGLANG, VLLM, Limit, Output


class FloatLinears(NamedTuple):
    """Linears that some engines read rightly only as floats. They stay float if the output is for one of those."""

    pattern: str
    """A regular expression for the end of their names."""
    engines: tuple[str, ...]
    reason: str

    def matches(self, module: str) -> bool:
        return bool(re.search(rf"\.{self.pattern}$", module))

    def limit(self) -> Limit:
        def applies(output: Output) -> bool:
            return output.quantizes(rf"\.{self.pattern}$")

        remedy = f"put the rule {{match: 're:.*{self.pattern}', keep: float}} first"
        return Limit(self.engines, self.reason, applies, silent=True, remedy=remedy)


@dataclass(frozen=True)
class Family:
    floats: Sequence[FloatLinears] = ()
    limits: Sequence[Limit] = ()

    @property
    def all_limits(self) -> list[Limit]:
        return [*(floats.limit() for floats in self.floats), *self.limits]


_INDEXER = FloatLinears(
    "indexer.(wk|weights_proj)", (VLLM, SGLANG), "it builds the indexer's wk and weights_proj only as floats"
)

# By the text model's `model_type`.
FAMILIES = {
    "deepseek_v32": Family(floats=[_INDEXER]),
    "glm_moe_dsa": Family(floats=[_INDEXER]),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())
