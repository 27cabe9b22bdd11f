"""Prints tables and progress, and keeps names from a model from acting on the terminal."""

import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from mlfc.support.wording import clipped

_NODES_WIDTH = 60
"""Exporters write names of hundreds of characters, which would bury the figures."""


def plain(text: str) -> str:
    """`text` with control characters spelled out."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def node_list(nodes: Sequence[str]) -> str:
    """The names of a kernel's nodes, clipped to fit a column."""
    return clipped(", ".join(nodes), _NODES_WIDTH)


def print_table(rows: Sequence[Sequence[str]], figures: Container[int] = ()) -> None:
    """The columns whose numbers are in `figures` are set to the right."""
    cells = [list(map(plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width) if number in figures else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())


@contextmanager
def working(activity: str) -> Iterator[None]:
    """Shows the activity and the time that it has taken, but only on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), activity, TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        progress.add_task(activity, total=None)
        yield
