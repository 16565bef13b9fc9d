"""The stand-in device refuses what a real one does, and counts what crosses to it."""

import pytest
import torch

from rayquant.kernels.transfer import CopyStream, to_host
from rayquant.testing.machine import BYTES_TO_DEVICE, BYTES_TO_HOST, LAUNCHES, WAITS
from rayquant.testing.stand_in import stand_in


def ones(device="cuda"):
    return torch.ones(4, device=device)


def from_another_stream():
    return CopyStream(torch.device("cuda", 0)).submit(ones).result() + 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ones() + ones("cpu"), "same device"),
        (lambda: ones() + ones("cuda:1"), "same device"),
        (lambda: torch.stack([ones().sum(), ones("cpu").sum()]), "same device"),
        (lambda: ones("cpu")[ones().long()], "same device"),
        (lambda: ones().index_select(0, ones("cpu").long()), "same device"),
        (lambda: ones().numpy(), "copy it to the host"),
        (lambda: torch.randn(2, device="cuda", generator=torch.Generator()), "host's generator"),
        (lambda: torch.empty(2000, device="cuda"), "out of memory"),
        (lambda: ones().to("cpu", non_blocking=True) + 1, "nobody has waited"),
        (lambda: ones("cpu").copy_(ones(), non_blocking=True).numpy(), "nobody has waited"),
        (from_another_stream, "without record_stream"),
    ],
)
def test_it_refuses(fault, message):
    with stand_in(devices=2, memory_bytes=4096), pytest.raises((RuntimeError, TypeError), match=message):
        fault()


def test_it_counts_transfers_launches_waits_and_memory():
    with stand_in() as machine:
        values = torch.arange(4.0).to("cuda", non_blocking=True)
        assert (values.device, values.is_cuda, values.is_cpu) == (torch.device("cuda", 0), True, False)
        doubled, tail = to_host([values * torch.tensor(2.0), values[2:]])
        assert torch.cuda.memory_allocated() == 16
        assert torch.cuda.max_memory_allocated() == 32
    assert (doubled.tolist(), tail.tolist()) == ([0, 2, 4, 6], [2, 3])
    assert machine.counts == {BYTES_TO_DEVICE: 16, BYTES_TO_HOST: 24, LAUNCHES: 1, WAITS: 1}
