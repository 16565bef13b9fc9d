"""The checkpoint that a page or a card is about, and what both say of it."""

import shlex
from dataclasses import dataclass
from statistics import fmean

from rayquant.events import Report
from rayquant.formats.engines import Output
from rayquant.reporting.provenance import Provenance


@dataclass(frozen=True)
class CheckpointSummary:
    base_model: str | None
    output: Output | None
    """None if the weights are floats."""
    weight_bytes: int
    adapter_rank: int = 0
    needs_remote_code: bool = False
    is_multimodal: bool = False

    @property
    def format(self) -> str:
        return self.output.format if self.output else "dense"

    @property
    def title(self) -> str:
        return f"{self.base_model or 'A model'} in the {self.format} format"

    def facts(self) -> dict[str, str]:
        schemes = "; ".join(map(str, self.output.declared.schemes)) if self.output else "floats"
        size = f"{self.weight_bytes / 1e9:,.1f} GB" if self.weight_bytes >= 1e9 else f"{self.weight_bytes / 1e6:.1f} MB"
        adapter = {"Adapter": f"LoRA of rank {self.adapter_rank}, which corrects the rounding"}
        return {"Weights": schemes, "Size": size} | (adapter if self.adapter_rank else {})

    def commands(self, provenance: Provenance) -> str:
        """Those that make it again, with the recipe in recipe.yaml."""
        is_export = provenance.format != self.format
        model = shlex.quote(provenance.base_model or "MODEL")
        first = "FIRST" if is_export else "OUT"
        quantize = " ".join(["rayquant quantize", model, first, "--config recipe.yaml", *provenance.data_flags])
        return f"{quantize}\nrayquant export FIRST OUT --format {self.format}" if is_export else quantize


def job_facts(report: Report, provenance: Provenance) -> dict[str, str]:
    sampled = f", {provenance.sampled_tokens:,} of them written by the model" if provenance.sampled_tokens else ""
    facts = {
        "Method": f"{provenance.method}, by rayquant {provenance.version}",
        "Calibration": f"{provenance.rows:,} rows, {provenance.tokens:,} tokens{sampled}"
        if provenance.rows
        else "none",
    }
    if records := report.records:
        worst = max(records, key=lambda record: record.error)
        mean = fmean(record.error for record in records)
        facts["Relative error"] = f"mean {mean:.4f}, worst {worst.error:.4f} in {worst.module}"
        facts["Fallbacks"] = f"{sum(bool(record.fallback) for record in records):,} of {len(records):,} linears"
    facts["Checked on"] = provenance.check_origin or "none, so the result was not compared with the source"
    if not score_facts(report):
        facts["Score"] = "none, for want of enough held-out rows; rayquant eval gives one"
    return facts


def score_facts(report: Report) -> dict[str, str]:
    scores = report.scores
    # An earlier release scored a few rows, which may have been calibrated on, and gave no standard error.
    if scores is None or scores.kl_error is None:
        return {}
    return {
        "KL from the source": f"{scores.kl:.3g} ± {scores.kl_error:.2g} (standard error)",
        "Perplexity": f"{scores.ppl:,.2f}",
        "The source's perplexity": f"{scores.source_ppl:,.2f}",
        "Top-1 agreement": f"{scores.top1:.1%}",
        "Held-out rows": f"{scores.rows:,}",
        "Tokens checked": f"{scores.predictions:,}",
    }
