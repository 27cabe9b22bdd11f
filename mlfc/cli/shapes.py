"""The flags that fix a model's shapes, and their syntax."""

import re
from collections.abc import Iterable
from typing import Annotated

import typer

InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shapes", metavar="SHAPES", help='Fix inputs, as in "x:[1,3,224,224] y:[2]".'
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="Fix a named dimension. Repeatable."),
]

_SIZE = r"\s*[0-9]{1,18}\s*"
# A name may hold colons and brackets, so it ends only at a colon that a bracket follows.
_SHAPE = re.compile(r"[\s,]*(.+?)\s*:\s*\[([^\]]*)\][\s,]*")


def parse_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]] | None:
    """The shapes in texts such as `a:[1,3] input:0:[2]`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for rest in texts or ():
        while rest:
            found = _SHAPE.match(rest)
            if not found or not re.fullmatch(rf"\s*|{_SIZE}(,{_SIZE})*,?", found[2]):
                raise typer.BadParameter(
                    f'cannot read {rest!r}; give whole numbers, as in "x:[1,3,224,224] y:[2]"',
                    param_hint="--input-shapes",
                )
            _refuse_repeat(found[1], shapes, "--input-shapes")
            shapes[found[1]] = tuple(map(int, re.findall(r"\d+", found[2])))
            rest = rest[found.end() :]
    return shapes or None


def parse_dims(texts: Iterable[str] | None) -> dict[str, int | range] | None:
    """The dimensions in texts such as `batch=1`, or `sequence=1:512` with both ends included."""
    dims: dict[str, int | range] = {}
    for text in texts or ():
        found = re.fullmatch(rf"(.+)=({_SIZE})(?::({_SIZE}))?", text)
        if not found or int(found[3] or found[2]) < int(found[2]):
            raise typer.BadParameter(
                f"cannot read {text!r}; write NAME=N, as in batch=1, or NAME=LOW:HIGH",
                param_hint="--dim",
            )
        name, low, high = found.groups()
        _refuse_repeat(name, dims, "--dim")
        dims[name] = int(low) if high is None else range(int(low), int(high) + 1)
    return dims or None


def _refuse_repeat(name: str, seen: Iterable[str], flag: str) -> None:
    if name in seen:
        raise typer.BadParameter(f"{name!r} is given twice; keep one", param_hint=flag)
