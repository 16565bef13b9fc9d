"""All the rows of one source, in the order in which they are taken. Nothing is read before it is asked for."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

import numpy as np

from rayquant.calibration.data_file import DataFile
from rayquant.calibration.documents import Document, Record, batched, documents_of
from rayquant.calibration.encoding import encoded
from rayquant.calibration.locating import files_of
from rayquant.calibration.records import file_records, memory_records
from rayquant.calibration.sampling import Sampling
from rayquant.calibration.shaping import packed, separator_ids, split
from rayquant.calibration.sources import DataSource, InMemory
from rayquant.calibration.text_windows import characters_to_read, leading_texts, windows
from rayquant.calibration.vocabulary import Row, Vocabulary

DEFAULT_TEXT_LENGTH = 2048
# Shuffling draws from this much at a time, so that it too reads only the start of a huge file.
POOL_ROWS, POOL_CHARACTERS = 100_000, 32 << 20


@dataclass(frozen=True)
class SourceRows:
    source: DataSource
    vocabulary: Vocabulary
    sampling: Sampling
    share: float
    """Of the budget, from 0 to 1."""
    spare: int
    random: Random | None
    """None keeps the stored order."""

    def __iter__(self) -> Iterator[Row]:
        if isinstance(self.source.location, InMemory):
            return self._record_rows(memory_records(self.source.location, self._column))
        files = files_of(self.source)
        if self.random:
            self.random.shuffle(files)
        if all(file.kind.format == "text" for file in files):
            return self._text_rows(files)
        return self._record_rows(
            record for file in files for record in file_records(file, self._column, self._text_characters)
        )

    @property
    def _column(self) -> str | None:
        return self.source.column or self.sampling.column

    @property
    def _length(self) -> int:
        return self.vocabulary.row_length(self.sampling.seq_len, DEFAULT_TEXT_LENGTH)

    @property
    def _full_rows(self) -> int:
        """That meet the whole budget, which falls to this source if the others run out."""
        return math.ceil(self.sampling.budget / self.sampling.cost(self._length))

    @property
    def _text_characters(self) -> int:
        return characters_to_read(self._full_rows * self._length)

    def _text_rows(self, files: list[DataFile]) -> Iterator[Row]:
        if texts := list(leading_texts(files, self._text_characters)):
            encodings = self.vocabulary.encode(texts, special_tokens=False)
            ids = np.concatenate([self.vocabulary.checked(part, str(self.source)) for part in encodings])
            yield from windows(ids, self._length, math.ceil(self._full_rows * self.share), self.spare, self.random)

    def _record_rows(self, records: Iterable[Record]) -> Iterator[Row]:
        documents = documents_of(records, self._column, self.vocabulary)
        encodings = encoded(_shuffled(documents, self.random) if self.random else documents, self.vocabulary)
        if self.sampling.pack:
            separator = separator_ids(self.sampling.separator, self.vocabulary)
            yield from packed((ids for ids, _ in encodings), separator, self._length)
            return
        # Whoever made rows of ids chose their length, so the default for text does not cut them.
        given_length = self.sampling.seq_len or self.vocabulary.context_length
        for ids, was_text in encodings:
            yield from split(ids, self._length if was_text else given_length or len(ids))


def _shuffled(documents: Iterable[Document], random: Random) -> Iterator[Document]:
    for pool in batched(documents, POOL_ROWS, POOL_CHARACTERS):
        random.shuffle(pool)
        yield from pool
