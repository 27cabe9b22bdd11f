"""Writes the code that `--dump-code` asks for, as the compiler produces it."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import typer

from mlfc.support.files import writing

log = logging.getLogger("mlfc")

# Each kind of code, with a comment in its language.
_TITLES = {"relay": "// {}", "tir": "// {}", "ll": "; {}", "asm": "/* {} */", "c": "/* {} */"}


class Dumps:
    """The `dump` argument of `mlfc.build`: each kind goes to `<archive>.<kind>`.

    Text is written as it arrives, so that a build which fails leaves what led up to the failure.
    """

    def __init__(self, lists: Iterable[str], archive: Path) -> None:
        kinds = [kind.strip() for text in lists for kind in text.split(",") if kind.strip()]
        if unknown := [kind for kind in kinds if kind not in _TITLES]:
            raise typer.BadParameter(
                f"there is no code of kind {unknown[0]!r}; choose from {', '.join(_TITLES)}",
                param_hint="--dump-code",
            )
        self.paths = {kind: Path(f"{archive}.{kind}") for kind in kinds}
        self._started: set[str] = set()

    def __call__(self, kind: str, title: str, text: Callable[[], str]) -> None:
        if path := self.paths.get(kind):
            section = f"{_TITLES[kind].format(title)}\n{text().rstrip()}\n\n"
            mode = "a" if kind in self._started else "w"
            with writing(path), path.open(mode, encoding="utf-8") as file:
                file.write(section)
            self._started.add(kind)

    def note_absent(self) -> None:
        for kind in self.paths:
            if kind not in self._started:
                log.warning("this build has no %s code to dump", kind)
