from collections.abc import Sequence


class RayquantError(Exception):
    """A failure whose message is one sentence meant for the user."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__


def listed(names: Sequence[str], most: int = 5) -> str:
    """For one of our sentences, however many there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
