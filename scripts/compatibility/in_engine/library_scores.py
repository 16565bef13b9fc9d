"""The log-probabilities of some rows in transformers or GPTQModel."""

from pathlib import Path

import libraries
import torch

prepare = libraries.prepare


@torch.no_grad()
def run(trial: dict) -> dict:
    ids = torch.tensor(trial["rows"])
    logits = libraries.load(trial["engine"], Path(trial["checkpoint"]))(input_ids=ids).logits[:, :-1].float()
    return {"rows": trial["rows"], "logprobs": logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].tolist()}
