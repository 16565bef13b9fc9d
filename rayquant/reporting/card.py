"""The model card: Markdown, under the front matter that the Hugging Face hub reads."""

import re
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from rayquant.events import Report
from rayquant.reporting import serving
from rayquant.reporting.checkpoint_summary import CheckpointSummary, job_facts, score_facts
from rayquant.reporting.provenance import Provenance

CARD_FILE = "README.md"
SOURCE_CARD_FILE = "README.source.md"
_MARK = "<!-- This card was written by rayquant. -->"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)


class _Verbatim(str):
    """Markdown that is not to be escaped."""


def _escaped(value: object) -> str:
    if isinstance(value, _Verbatim):
        return value
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(str(value).split()))


def _fenced(code: str, language: str) -> _Verbatim:
    """A fence is closed only by one at least as long."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return _Verbatim(f"{fence}{language}\n{code.rstrip()}\n{fence}")


_TEMPLATES = Environment(
    loader=PackageLoader(__package__), undefined=StrictUndefined, finalize=_escaped, trim_blocks=True
)
_TEMPLATES.filters["fenced"] = _fenced


def is_our_card(card: bytes) -> bool:
    return _MARK.encode() in card


def model_card(
    checkpoint: CheckpointSummary, job: tuple[Report, Provenance] | None, source_card: bytes, links_source: bool
) -> str:
    metadata = _licence_of(source_card)
    if checkpoint.base_model:
        metadata |= {"base_model": checkpoint.base_model, "base_model_relation": "quantized"}
    metadata["tags"] = ["rayquant", checkpoint.format]
    provenance = job[1] if job else None
    body = _TEMPLATES.get_template("card.md.jinja").render(
        checkpoint=checkpoint,
        provenance=provenance,
        facts=checkpoint.facts() | (job_facts(*job) | score_facts(job[0]) if job else {}),
        usages=serving.usages(checkpoint, provenance.tensor_parallel if provenance else 1),
        verdicts=serving.verdicts(checkpoint),
        source_card=SOURCE_CARD_FILE if links_source else None,
    )
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n{_MARK}\n\n{body}"


def _licence_of(card: bytes) -> dict[str, Any]:
    """Nothing, if the card has no front matter that can be read."""
    found = _FRONT_MATTER.match(card.decode("utf-8-sig", errors="replace"))
    try:
        # This loader leaves every value as text.
        metadata = yaml.load(found[1], yaml.BaseLoader) if found else None
    except (yaml.YAMLError, RecursionError):
        return {}
    return {key: metadata[key] for key in _LICENCE_KEYS if key in metadata} if isinstance(metadata, dict) else {}
