"""Keeps the names and lists that a model supplies short enough for one line of a message."""

from collections.abc import Sequence


def clipped(text: str, width: int) -> str:
    """The text in at most `width` characters, ending in "..." if it was cut."""
    return text if len(text) <= width else f"{text[: width - 3]}..."


def first_few(items: Sequence[str], most: int) -> str:
    """At most `most` items, as in "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
