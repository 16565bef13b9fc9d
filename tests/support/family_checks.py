"""Invariants 1 to 3 for one family, against transformers' own model. The tests and the sweep share them."""

import re

import in_process
import tiny
import torch
from outputs import config_of, distance, float_model, float_tensors, load_strictly, report_of, tensors_of

from rayquant.models.hf.meta_model import installed
from rayquant.tasks.forward import Embed, Forward
from rayquant.tasks.weight_store import SourceLayer

TEXT_FAMILIES = """
llama mistral qwen2 qwen3 gemma2 gemma3_text gemma4_text phi3 gpt2 olmo2 mixtral qwen2_moe qwen3_moe olmoe qwen3_next
qwen3_5_moe_text deepseek_v3 deepseek_v32 glm_moe_dsa deepseek_v4 kimi_linear glm4_moe gpt_oss llama4_text granitemoe
minimax minimax_m2 nemotron_h
"""
WRAPPERS = ["gemma3", "gemma4", "mistral3", "kimi_k25", "qwen3_5_moe", "qwen3_vl_moe", "llama4"]
LISTED = [*TEXT_FAMILIES.split(), *WRAPPERS]
ROWS = [row[:40] for row in tiny.random_rows()[:6]] + [[5, 6, 7]]
TOKENS = sum(map(len, ROWS))
ROUTED = re.compile(r"\.experts\.\d+\.")


class Family:
    """A tiny model on disk, and what transformers makes of it."""

    def __init__(self, source, folder, **options):
        """`options` are given both to transformers and to rayquant."""
        self.source, self.folder, self.options = source, folder, options
        self.ids = tiny.probe_ids()[:2]
        self.logits = self.logits_of(load_strictly(source, **options))
        assert self.logits.isfinite().all()
        self.settings = options | {
            "calibration": tiny.save_rows(folder / "rows.jsonl", ROWS),
            "eval_text": tiny.save_rows(folder / "checks.jsonl", self.ids.tolist()),
            "group_size": 16,
        }

    @classmethod
    def made(cls, family, folder, dtype=torch.float32, **overrides):
        return cls(tiny.save_model(family, folder / "source", dtype, **overrides), folder)

    def logits_of(self, model):
        return model(input_ids=self.ids, use_cache=False).logits

    def check_transforms(self, method):
        """Invariants 1 and 2. Returns the layers' structures."""
        out = self.folder / f"unrounded-{method}"
        with in_process.job_done(self.source, out, **self.settings, method=method, rounding=False) as done:
            assert distance(self._streamed_logits(done.executor), self.logits) < 1e-4, "layer by layer it differs"
        assert distance(self.logits_of(float_model(out, **self.options)), self.logits) < 1e-3, "transforms change it"
        layers, before, after = done.planner.model_info.layers, tensors_of(self.source), tensors_of(out)
        if any(input_group.fold for layer in layers for input_group in layer.input_groups):
            assert any(distance(after[key], before[key]) > 0.01 for key in before.keys() & after.keys()), (
                "no fold shows"
            )
        return layers

    def check_accounts(self, method, **settings):
        """Invariant 3, and that the stored weights give the divergence that the job measured."""
        out = self.folder / method
        done = in_process.quantize(self.source, out, **self.settings | settings, method=method)
        report, before, after = report_of(out), tensors_of(self.source), float_tensors(out)
        assert {(row["tokens"], row["kept_tokens"]) for row in report if row["expert"] is None} == {(TOKENS, TOKENS)}
        for index, layer in enumerate(done.planner.model_info.layers):
            routed = {row["expert"]: row["tokens"] for row in report if row["layer"] == index}
            routed.pop(None, None)
            assert sum(routed.values()) == (layer.experts.top_k * TOKENS if layer.experts else 0), "tokens are lost"
        assert sum(map(torch.numel, after.values())) == sum(map(torch.numel, before.values())), "weights are lost"
        assert all(ROUTED.search(key) for key in after.keys() - before.keys()), "tensors are renamed"
        self._check_floats_are_declared(out, {row["module"] for row in report})
        self.check_divergence(out, done.summary.report.scores.kl)
        return done

    def check_divergence(self, out, claimed):
        wanted, found = (
            logits[:, :-1].float().log_softmax(-1)
            for logits in (self.logits, self.logits_of(float_model(out, **self.options)))
        )
        kl = float((wanted.exp() * (wanted - found)).sum(-1).mean())
        assert abs(kl - claimed) <= 0.15 * kl + 2e-5, f"the job measured a KL of {claimed:.3g}, and it is {kl:.3g}"

    def transformers_loads(self, out):
        """Invariant 4, in this process."""
        wanted = self.logits_of(float_model(out, **self.options))
        try:
            return distance(self.logits_of(load_strictly(out, **self.options)), wanted) < 1e-3
        # A loader that does not expect packed weights can raise anything.
        except Exception:
            return False

    def _check_floats_are_declared(self, out, rounded):
        ignored = config_of(out)["quantization_config"]["ignore"]
        matrices = {key[:-7] for key, tensor in tensors_of(out).items() if key.endswith(".weight") and tensor.ndim == 2}
        assert not matrices & rounded
        # Only the token embedding goes without saying.
        assert len(matrices - set(ignored)) <= 1, f"not declared float: {sorted(matrices - set(ignored))}"

    def _streamed_logits(self, executor):
        context = executor.worker.context_for(call=None)
        embed = Embed(range(1), [[self.ids.numpy()]], for_source=True, for_quantized=False)
        group = executor.wait(executor.run(embed)).source
        for layer in range(len(context.plan.layers)):
            group = executor.wait(executor.run(Forward(SourceLayer(layer), group)))
        (batch,) = context.store.get(group.shards[0])
        with installed(context.meta_model.model, context.weights.source_non_layer()):
            return context.meta_model.logits(*batch)
