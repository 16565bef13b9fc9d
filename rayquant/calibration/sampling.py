"""How many rows to take, and how to choose and shape them."""

from dataclasses import dataclass

from rayquant.errors import RayquantError

DEFAULT_SAMPLES = 128


@dataclass(frozen=True, kw_only=True)
class Sampling:
    samples: int | None = None
    """The most rows. With neither this nor `tokens`, DEFAULT_SAMPLES."""
    tokens: int | None = None
    """Instead of `samples`: as many rows as give at least this many tokens."""
    seq_len: int | None = None
    column: str | None = None
    """For the sources that name none."""
    shuffle: bool = False
    seed: int = 0
    pack: bool = False
    separator: str | None = None
    """Text between packed documents. By default the tokenizer's EOS token."""
    as_first_release: bool = False
    """Read CSV and render chats as the first release did, so that a job which it began finds the same rows."""

    def __post_init__(self) -> None:
        for name in ("samples", "tokens", "seq_len"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RayquantError(f"{name} cannot be {value}: it should be at least 1.")
        if self.samples and self.tokens:
            raise RayquantError("samples and tokens both say how much data to use; give one of them.")
        if self.separator is not None and not self.pack:
            raise RayquantError("A separator goes between packed documents, so it needs pack.")

    @property
    def budget(self) -> int:
        return self.tokens or self.samples or DEFAULT_SAMPLES

    def cost(self, row_length: int) -> int:
        """What a row takes of the budget."""
        return row_length if self.tokens else 1
