"""Comparing two models' logits a slice of the vocabulary at a time, so that the whole never exists."""

from collections.abc import Iterable

import torch
from torch import Tensor

# That of a vector which points the opposite way. A token with tiny hidden states could otherwise set a mean alone.
_WORST_ERROR = 2.0


def token_scores(slices: Iterable[tuple[Tensor, Tensor]], labels: Tensor) -> Tensor:
    """[4, tokens]: KL from the source, our loss, the source's loss, and 1 where they agree on the likeliest word.

    `slices` are the source's logits and ours, [tokens, words] each, in the order of the vocabulary.
    """
    found = []
    first = 0
    for pair in slices:
        logits = torch.stack(pair).float()
        peaks, words = logits.max(-1)
        places = labels - first
        own = logits.gather(2, places.clamp(0, logits.shape[2] - 1).expand(2, -1)[..., None])[..., 0]
        own = own.where((places >= 0) & (places < logits.shape[2]), 0)
        gaps = logits[0] - logits[1]
        masses = logits.sub_(peaks[..., None]).exp_()
        found.append((peaks, words + first, own, masses.sum(-1), gaps.mul_(masses[0]).sum(-1)))
        first += logits.shape[2]
    peaks, words, own, masses, gaps = map(torch.stack, zip(*found, strict=True))
    totals = (peaks.double() + masses.double().log()).logsumexp(0)
    kl = (gaps * (peaks[:, 0] - totals[0]).exp()).sum(0) - totals[0] + totals[1]
    losses = totals - own.sum(0)
    best = words.gather(0, peaks.argmax(0, keepdim=True))[0]
    return torch.stack([kl, losses[1], losses[0], best[0] == best[1]])


def relative_errors(wanted: Tensor, found: Tensor) -> Tensor:
    """For each row, since a few tokens' huge activations would otherwise be all that is measured."""
    wanted = wanted.double()
    errors: Tensor = (found.double() - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
    return errors.clamp_(max=_WORST_ERROR)
