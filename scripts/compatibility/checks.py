"""The two ways to try a case in an engine, and what their results come to."""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import tiny
import torch
from cases import RANKS, Case
from outputs import config_of
from trials import result_of

from rayquant.models.hf.config import load_config
from rayquant.storage import Folder

ROWS = torch.randint(3, tiny.VOCABULARY, (4, 64), generator=torch.Generator().manual_seed(0)).tolist()
# In nats for each token. Rounding to 4 bits moves these models by 0.1 to 0.3, and a misread module by more.
SLACK, TIMES_THE_FLOOR, HIGHEST_FLOOR = 0.02, 2, 0.06


class Finding(NamedTuple):
    outcome: Literal["right", "wrong", "fails", "unknown"]
    detail: str


def _trial(case: Case, work: Path, name: str, **others: object) -> dict:
    folder = case.folder(work)
    paths = {"checkpoint": str(folder / "out"), "dense": str(folder / "dense"), "result": str(folder / f"{name}.json")}
    return paths | {"architecture": case.config(work)["architectures"][0]} | others


@dataclass(frozen=True)
class Scoring:
    """The engine runs the model, and its log-probabilities are compared with transformers' for the dense export."""

    engine: str
    module: str

    def trials(self, case: Case, work: Path) -> list[dict]:
        is_wrapper = "text_config" in case.config(work)
        auto_class = "AutoModelForImageTextToText" if is_wrapper else "AutoModelForCausalLM"
        own = _trial(case, work, f"{self.engine}-scores", engine=self.engine, rows=ROWS, auto_class=auto_class)
        if self.module == "library_scores":
            return [own]
        # The floor is how far the engine is from transformers on floats of the same family.
        default = Case(case.family, "default", {})
        default.make(work)
        floor = _trial(default, work, f"{self.engine}-floor", rows=ROWS)
        return [own, floor | {"checkpoint": floor["dense"]}]

    def finding(self, case: Case, work: Path) -> Finding:
        own, *floors = self.trials(case, work)
        floor = SLACK
        for trial in floors:
            if "error" in result_of(trial):
                return Finding("unknown", f"it cannot run the family's floats here: {result_of(trial)['error']}")
            floor = _gap(trial["dense"], trial["result"])
        if floor > HIGHEST_FLOOR:
            return Finding("unknown", f"it is off by {floor:.3f} even on the family's floats")
        if error := result_of(own).get("error"):
            return Finding("fails", error)
        gap = _gap(own["dense"], own["result"])
        outcome = "right" if gap <= TIMES_THE_FLOOR * floor + SLACK else "wrong"
        return Finding(outcome, f"off by {gap:.3f}" + f", and by {floor:.3f} on floats" * bool(floors))


@cache
def _gap(dense: str, result_file: str) -> float:
    result = result_of({"result": result_file})
    ids = torch.tensor(result["rows"])
    logprobs = _dense_model(dense)(input_ids=ids).logits[:, :-1].float().log_softmax(-1)
    return float((logprobs.gather(2, ids[:, 1:, None])[..., 0] - torch.tensor(result["logprobs"])).abs().mean())


@lru_cache(maxsize=1)
def _dense_model(folder: str) -> torch.nn.Module:
    config = load_config(Folder.at(folder), config_of(Path(folder)))
    return tiny.factory_for(config).from_pretrained(folder, config=config, dtype=torch.float32).requires_grad_(False)


@dataclass(frozen=True)
class Loading:
    """Each rank builds the model and its draft, and must hold the weights that it gets from the dense export."""

    engine: str
    module: str
    expert_parallel: bool = False

    def trials(self, case: Case, work: Path) -> list[dict]:
        if self.expert_parallel and not case.has_experts:
            return []
        name = f"{self.engine}-{'ep' if self.expert_parallel else 'tp'}"
        common = {"expert_parallel": self.expert_parallel, "has_draft": case.has_draft}
        sizes = [RANKS] if self.expert_parallel else [1, RANKS]
        places = [(ranks, rank) for ranks in sizes for rank in range(ranks)]
        return [_trial(case, work, f"{name}{ranks}-{rank}", ranks=ranks, rank=rank, **common) for ranks, rank in places]

    def finding(self, case: Case, work: Path) -> Finding:
        trials = self.trials(case, work)
        results = [result_of(trial) for trial in trials]
        for trial, result in zip(trials, results, strict=True):
            if faults := result.get("faults"):
                return Finding("wrong", f"on rank {trial['rank']} of {trial['ranks']}, {faults[0]}")
        for result in results:
            if errors := result.get("errors") or ("error" in result and [result["error"]]):
                return Finding("fails", errors[0])
            if "unchecked" in result:
                return Finding("unknown", f"it cannot load the dense export here: {result['unchecked']}")
        taken, dense_taken = ({key for one in results for key in one[name]} for name in ("taken", "dense_taken"))
        if skipped := _skipped(case.folder(work), taken, dense_taken):
            return Finding("wrong", f"no rank reads {skipped[0]}")
        return Finding("right", "")


def _skipped(folder: Path, taken: set[str], dense_taken: set[str]) -> list[str]:
    """Tensors that no rank read, other than those of modules that the engine does not read as floats either."""
    unused = {key.rpartition(".")[0] for key in _keys(folder / "dense") - dense_taken}
    # The engines take shapes and groups from the config, and symmetric gptq's zero points are all the same.
    implied = ("weight_shape", "g_idx", "qzeros")
    keys = sorted(_keys(folder / "out") - taken)
    return [key for key in keys if not key.endswith(implied) and key.rpartition(".")[0] not in unused]


def _keys(folder: Path) -> set[str]:
    return set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])
