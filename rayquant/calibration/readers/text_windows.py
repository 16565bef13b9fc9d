"""Plain text, which has no rows of its own, as windows from all over it."""

from collections.abc import Iterator, Sequence
from random import Random

from rayquant.calibration.readers.data_file import DataFile
from rayquant.calibration.shaping import split
from rayquant.calibration.vocabulary import Row

# Plain text is read up to the larger of these, which leaves enough to spread the rows over.
_LEAST_CHARACTERS = 4 << 20
_CHARACTERS_PER_TOKEN = 8


def characters_to_read(tokens: int) -> int:
    return max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)


def leading_texts(files: Sequence[DataFile], characters: int) -> Iterator[str]:
    """The files' texts that are not blank, up to a number of characters in all."""
    for file in files:
        if characters <= 0:
            return
        text = file.read_text(characters)
        characters -= len(text)
        if text.strip():
            yield text


def windows(ids: Row, length: int, wanted: int, spare: int, random: Random | None) -> Iterator[Row]:
    """All of them, the `wanted` first and then the `spare`. A short one is wanted only if whole ones are too few."""
    rows = split(ids, length)
    whole = len(ids) // length
    if random:
        order = [*random.sample(range(whole), whole), *range(whole, len(rows))]
    else:
        order = _evenly_spaced(range(len(rows) if len(rows) <= wanted else whole), wanted)
        for count in (spare, len(rows)):
            order += _evenly_spaced(sorted(set(range(len(rows))) - set(order)), count)
    return iter([rows[index] for index in order])


def _evenly_spaced(values: Sequence[int], count: int) -> list[int]:
    # torch's own rounding, so that other tools which space their windows this way get the same ones.
    import torch

    places = torch.linspace(0, len(values) - 1, min(count, len(values))).long().tolist()
    return list(values) if count >= len(values) else [values[place] for place in places]
