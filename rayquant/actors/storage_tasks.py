"""Tasks on stored tensors that need no activations."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from rayquant.actors.messages import Outcome, Solved, Stored
from rayquant.actors.rounding import Matrix, PartBuilder
from rayquant.actors.worker import Worker
from rayquant.blueprint import Treatment
from rayquant.formats.containers.safetensors import Part


def verify(worker: Worker, parts: Sequence[Part]) -> Outcome[bool]:
    return Outcome(all(part.is_intact(worker.work) for part in parts))


def write_part(worker: Worker, stem: str, content: Stored[Tensor]) -> Outcome[Part]:
    return Outcome(worker.write(stem, content.view()))


def convert(worker: Worker, layer: int | None, keys: Mapping[str, Treatment | None]) -> Outcome[Solved]:
    """Decode tensors that no calibration reaches, and round those that have a treatment."""
    builder = PartBuilder(worker, layer)
    # An end that is untied has no key of its own in the source.
    origins = {key: key if key in worker.source.weights else worker.plan.names.outer[key] for key in keys}
    worker.reader.expect("conversion", [entry for key in origins.values() for entry in worker.source.stored(key)])
    for key, treatment in keys.items():
        weight = worker.source.read(origins[key], worker.device, worker.model_dtype)
        if treatment:
            matrix = Matrix([(key.removesuffix(".weight"), len(weight))], tokens=0)
            builder.add_rounded([matrix], weight[None], None, treatment)
        else:
            builder.add_float(key, weight)
    worker.reader.expect("conversion", [])
    return builder.finish("converted")
