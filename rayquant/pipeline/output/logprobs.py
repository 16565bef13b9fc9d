"""The log-probabilities that a checkpoint gives some rows of tokens, for an engine's to be compared with."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from rayquant.errors import RayquantError
from rayquant.formats.json_files import read_json
from rayquant.pipeline.state.file_names import LOGPROBS_FILE
from rayquant.storage import Folder

_DECIMALS = 4
Row = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=2)]


class Logprobs(BaseModel):
    rows: Annotated[list[Row], Field(min_length=1)]
    values: list[list[float]]
    """For each token of each row but its first."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if [len(row) - 1 for row in self.rows] != [len(values) for values in self.values]:
            raise ValueError("the values do not fit the rows")
        return self


def logprobs_file(public_rows: Sequence[Sequence[int]], values: Sequence[Sequence[float]]) -> dict[str, bytes]:
    """By name. `values` are of the first few held-out rows. If those are private, there are no rows and no file."""
    pairs = [(row, own) for row, own in zip(public_rows, values, strict=False) if own]
    if not pairs:
        return {}
    stored = Logprobs(
        rows=[list(row) for row, _ in pairs],
        values=[[round(value, _DECIMALS) for value in own] for _, own in pairs],
    )
    return {LOGPROBS_FILE: stored.model_dump_json().encode()}


def read_logprobs(out: Folder) -> Logprobs | None:
    if not out.has(LOGPROBS_FILE):
        return None
    try:
        return Logprobs.model_validate(read_json(out, LOGPROBS_FILE))
    except ValidationError as error:
        raise RayquantError(f"{out / LOGPROBS_FILE} cannot be read ({error.errors()[0]['msg']}).") from None
