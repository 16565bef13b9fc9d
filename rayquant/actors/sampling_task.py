"""The one task that holds a whole model."""

import torch

from rayquant.actors.messages import Outcome
from rayquant.actors.worker import Worker
from rayquant.models.config import load_tokenizer
from rayquant.models.self_sampling import Script, load_whole_model, sample_rows


def sample(worker: Worker, count: int, length: int, seed: int) -> Outcome[list[list[int]]]:
    folder, random = worker.source_folder, torch.Generator().manual_seed(seed)
    script = Script.of(load_tokenizer(folder))
    model = load_whole_model(folder, worker.skeleton.dtype, worker.device)
    return Outcome(sample_rows(model, script, count, length, random))
