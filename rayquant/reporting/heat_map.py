"""Tokens for each expert, as an image with a pixel for each: 15,000 SVG rectangles would take a megabyte."""

import base64
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import png

_SHADES = 64
_LIGHT_TO_DARK = np.array([(250, 246, 205), (120, 198, 180), (40, 120, 180), (16, 32, 84)])
_NO_TOKENS = (214, 40, 57)
_NO_EXPERT = (255, 255, 255)
_PALETTE = [
    *(
        tuple(round(np.interp(place, range(len(channel)), channel)) for channel in _LIGHT_TO_DARK.T)
        for place in np.linspace(0, len(_LIGHT_TO_DARK) - 1, _SHADES)
    ),
    _NO_TOKENS,
    _NO_EXPERT,
]


@dataclass(frozen=True)
class HeatMap:
    image: str
    layers: list[int]
    experts: int
    scale: str
    """An image of the shades."""
    ticks: tuple[int, int, int]
    """The counts at the scale's start, middle and end."""
    no_tokens: str
    """An image of that colour."""

    @classmethod
    def of(cls, tokens: Mapping[int, Mapping[int, int]]) -> Self:
        counts = [count for layer in tokens.values() for count in layer.values() if count]
        # A few extreme experts would leave one shade for all the others.
        least, most = map(int, np.percentile(counts, (1, 99), method="nearest"))
        experts = 1 + max(map(max, tokens.values()))

        def shade(count: int | None) -> int:
            if not count:
                return _PALETTE.index(_NO_EXPERT if count is None else _NO_TOKENS)
            clamped = min(max(count, least), most)
            return round((_SHADES - 1) * math.log(clamped / least) / (math.log(most / least) or 1))

        return cls(
            image=_image([[shade(layer.get(expert)) for expert in range(experts)] for layer in tokens.values()]),
            layers=list(tokens),
            experts=experts,
            scale=_image([list(range(_SHADES))]),
            ticks=(least, round(math.sqrt(least * most)), most),
            no_tokens=_image([[shade(0)]]),
        )


def _image(rows: list[list[int]]) -> str:
    """A data URI."""
    stream = io.BytesIO()
    png.Writer(len(rows[0]), len(rows), palette=_PALETTE).write(stream, rows)
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
