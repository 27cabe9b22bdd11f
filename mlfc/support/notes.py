"""Keeps the notes that a build logs, so that a cached result can repeat them."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("mlfc")

Note = tuple[int, str]
"""A level and a message."""


@contextmanager
def recording() -> Iterator[dict[Note, None]]:
    """This thread's notes, each once and in order. They are logged as usual too."""
    notes: dict[Note, None] = {}
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread:
            notes[record.levelno, record.getMessage()] = None
        return True

    # First, since a user's filter may drop a note that another process should see.
    log.filters.insert(0, keep)
    try:
        yield notes
    finally:
        log.removeFilter(keep)


def repeat(notes: Iterable[Note]) -> None:
    """Log recorded notes again, each at its level."""
    for level, message in notes:
        log.log(level, "%s", message)


def levels() -> set[int]:
    """The levels of note that are turned on. One of another level is not made, nor recorded."""
    return set(filter(log.isEnabledFor, (logging.INFO, logging.WARNING)))
