"""Markdown tables, and the sections of docs/benchmarks.md that scripts write."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    named = dict.fromkeys(column for row in rows for column in row)
    columns = [column for column in named if any(row.get(column) for row in rows)]
    lines = [_line(row.get(column, "") for column in columns) for row in rows]
    return "\n".join([_line(columns), "|---" * len(columns) + "|", *lines])


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def publish(text: str, section: str | None) -> None:
    """Print `text`, and put it between the section's two marks. A new section goes at the end of the page."""
    print(text, flush=True)
    if section:
        opening = f"<!-- {section} -->\n"
        closing = f"\n<!-- /{section} -->\n"
        before, _, rest = PAGE.read_text().partition(opening)
        PAGE.write_text(before + opening + text + closing + rest.partition(closing)[2])
