"""Charts as SVG images. pygal draws one in milliseconds, which matters where a whole job takes seconds."""

import base64
import math
import re
from collections.abc import Mapping
from typing import Any

import pygal
from pygal.style import Style

_COLOURS = (
    *("#2878b4", "#e07b1a", "#2e9b5b", "#d62839", "#8558b8", "#8a5a44", "#e66fbd", "#7d8891"),
    *("#b5b018", "#1ac0d0", "#14235c", "#f2b872", "#8fd68a", "#7a1040", "#b7b2f0", "#0d5a4a"),
)
# The date, and what only pygal's own script reads.
_UNSEEN = re.compile(rb"<!--.*?-->|<script.*?</script>|<desc.*?</desc>", re.DOTALL)
_MOST_LAYER_LABELS = 16


def by_layer(series: Mapping[str, Mapping[int, float]], unit: str, width: int, as_percent: bool = False) -> str:
    """A line for each of `series`, which are named only if there are several."""
    finite = {name: {layer: y for layer, y in own.items() if math.isfinite(y)} for name, own in series.items()}
    layers = range(1 + max(max(own) for own in series.values()))
    most = max((y for own in finite.values() for y in own.values()), default=0)
    chart = pygal.Line(
        **_look(width, height=400 if len(series) > 1 else 280),
        x_title="layer",
        y_title=unit,
        x_labels=list(map(str, layers)),
        x_labels_major_every=math.ceil(len(layers) / _MOST_LAYER_LABELS),
        show_minor_x_labels=False,
        truncate_label=-1,
        show_legend=len(series) > 1,
        truncate_legend=-1,
        range=None if as_percent else (0, 1.05 * most or 1),
        max_scale=6,
        value_formatter=lambda y: f"{100 * y:.4g}%" if as_percent else f"{y:.3g}",
    )
    for name, own in finite.items():
        # Dots are most of a chart's bytes, but a lone value has no line.
        chart.add(name, [own.get(layer) for layer in layers], show_dots=len(own) <= _MOST_LAYER_LABELS)
    return _image(chart)


def by_stage(seconds: Mapping[str, float], width: int) -> str:
    stages = sorted(seconds, key=seconds.__getitem__)
    total = sum(seconds.values()) or 1
    chart = pygal.HorizontalBar(
        **_look(width, height=90 + 24 * len(stages)),
        x_title="seconds",
        x_labels=[f"{stage}, {seconds[stage] / total:.0%}" for stage in stages],
        show_legend=False,
        max_scale=8,
        value_formatter=lambda value: f"{value:,.6g}",
    )
    chart.add("", [seconds[stage] for stage in stages])
    return _image(chart)


def _look(width: int, height: int) -> dict[str, Any]:
    style = Style(
        background="white",
        plot_background="white",
        foreground="#39434d",
        foreground_strong="#39434d",
        foreground_subtle="#c9d0d6",
        guide_stroke_color="#dde2e6",
        major_guide_stroke_color="#dde2e6",
        opacity="1",
        stroke_opacity="1",
        colors=_COLOURS,
        stroke_width=2,
        font_family="sans-serif",
        **dict.fromkeys(("label_font_size", "major_label_font_size", "legend_font_size", "title_font_size"), 13),
    )
    # Without `js`, pygal links to a script on the web.
    return {"style": style, "width": width, "height": height, "margin": 12, "js": []}


def _image(chart: pygal.Graph) -> str:
    """A data URI. In an `img`, whatever an SVG holds can neither run nor fetch."""
    chart.uuid = "0"  # in place of a random one, so that the same figures give the same bytes
    return f"data:image/svg+xml;base64,{base64.b64encode(_UNSEEN.sub(b'', chart.render())).decode()}"
