"""Rewrite the tables in docs/formats.md from rayquant/formats/engines.py: `python scripts/engines_table.py`."""

import re
from pathlib import Path

from rayquant.formats.declaration import Declaration
from rayquant.formats.engines import ENGINES, LIMITS, Limit, Output, verdicts
from rayquant.kernels.quantizers.scheme import Scheme

PAGE = Path(__file__).parents[1] / "docs" / "formats.md"
_GENERATED = re.compile(r"(?<=<!-- Written by scripts/engines_table.py. -->\n).*?(?=<!-- End. -->)", re.DOTALL)
_SYMMETRIC = "symmetric, 4 or 8 bits", [Scheme(4, 128, True), Scheme(8, 128, True)]
_ASYMMETRIC = "asymmetric, 4 bits", [Scheme(4, 128, False)]
_NARROW = "symmetric, 2 or 3 bits", [Scheme(2, 128, True), Scheme(3, 128, True)]
_FOUR_BITS = "4 bits", [Scheme(4, 128, True), Scheme(4, 128, False)]
ROWS = [
    *((["compressed-tensors"], *kind) for kind in (_SYMMETRIC, _ASYMMETRIC, _NARROW)),
    (["compressed-tensors"], "W4A8", [Scheme(4, 128, True, int8_inputs=True)]),
    (["compressed-tensors-fp8"], "FP8", [Scheme(8, -1, True, grid="fp8")]),
    *((["gptq", "gptq-v2"], *kind) for kind in (_SYMMETRIC, _ASYMMETRIC, _NARROW)),
    (["awq"], *_FOUR_BITS),
    (["awq-gemv", "awq-gemv-fast", "llm-awq"], *_FOUR_BITS),
    (["paroquant"], *_FOUR_BITS),
    (["qqq"], "W4A8", [Scheme(4, 128, True, grid="qqq", int8_inputs=True)]),
]


def word(limit: Limit | None) -> str:
    return "yes" if limit is None else "no"


def cell(engine: str, formats: list[str], schemes: list[Scheme]) -> str:
    """Fails if what the row lumps together does not have one verdict."""
    (pair,) = {
        tuple(
            word(verdicts(Output(name, Declaration(scheme, {"linear": scheme}, experts)))[engine])
            for experts in ({}, {"experts": scheme})
        )
        for name in formats
        for scheme in schemes
    }
    return " / ".join(dict.fromkeys(pair))


def tables() -> str:
    lines = [f"| Format | Scheme | {' | '.join(ENGINES)} |", "|---" * (2 + len(ENGINES)) + "|"]
    for formats, label, schemes in ROWS:
        cells = [", ".join(f"`{name}`" for name in formats), label, *(cell(one, formats, schemes) for one in ENGINES)]
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", "| Engine | Limit | Made to fail |", "|---|---|---|"]
    for limit in sorted(LIMITS, key=lambda limit: [ENGINES.index(engine) for engine in limit.engines]):
        reason = limit.reason[0].upper() + limit.reason[1:]
        lines.append(f"| {', '.join(limit.engines)} | {reason}. | {'yes' if limit.silent else ''} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    text, count = _GENERATED.subn(lambda _: f"\n{tables()}\n", PAGE.read_text())
    assert count == 1, f"{PAGE} has lost its markers"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
