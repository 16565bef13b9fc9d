from collections.abc import Sequence

_LONGEST_MESSAGE = 1600


class RayquantError(Exception):
    """A failure whose message is one sentence meant for the user."""

    def __str__(self) -> str:
        """A name from a wrong file can be of any length. The cause and the remedy are at the two ends."""
        text = super().__str__()
        half = _LONGEST_MESSAGE // 2
        return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} [...] {text[-half:]}"


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__


def listed(names: Sequence[str], most: int = 5) -> str:
    """For one of our sentences, however many there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_failure(error: BaseException) -> BaseException:
    """What set off a group of failures."""
    return first_failure(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
