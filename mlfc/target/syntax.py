"""Reads and writes the text of a target: a kind with its options, a list of those, or JSON."""

import json
import re
import shlex
from collections.abc import Iterable
from typing import Any

from mlfc.errors import OptionError

Written = tuple[str, dict[str, str]]
"""A kind and its options as they were written, unchecked."""

# Values hold commas too, as in -keys=arm_cpu,cpu. One ends an entry only before a word that is set
# off by a space or is a host's kind, and never inside quotes.
_BETWEEN_ENTRIES = re.compile(
    r"""(?:\s*,\s+(?=[A-Za-z])|\s+,|,(?=(?:c|llvm|cmsis-nn)(?:[\s,]|$)))"""
    r"""(?=[^'"]*(?:(?:'[^']*'|"[^"]*")[^'"]*)*$)"""
)


def split_targets(text: str) -> list[Written]:
    """Each entry of a list such as `opencl, llvm`, which has the host last."""
    if text.lstrip().startswith("{"):
        return _from_json(text)
    entries: list[Written] = []
    opens_with_host = re.match(r"\s*(c|llvm)\s", text)
    for part in [text] if opens_with_host else _BETWEEN_ENTRIES.split(text):
        kinds, options = _from_words(part, text)
        *bare, last = kinds.split(",")
        entries += [*((kind, {}) for kind in bare), (last, options)]
        if "host" in options:
            entries.append(_from_words(options.pop("host"), text))
    return entries


def join_targets(entries: Iterable[Written]) -> str:
    """The text that `split_targets` reads as those entries."""

    def spell(key: str, value: str) -> str:
        # shlex would leave a comma bare, where it could end the entry.
        is_bare = shlex.quote(value) == value
        return f"-{key}='{value}'" if is_bare else f"-{key}={shlex.quote(value)}"

    return ", ".join(
        " ".join([kind, *(spell(*x) for x in options.items())]) for kind, options in entries
    )


def _from_json(text: str) -> list[Written]:
    def spell(value: object) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    def entry(given: dict[str, Any]) -> Written:
        options = {key: spell(value) for key, value in given.items()}
        return options.pop("kind", ""), options

    try:
        document = json.loads(text)
        host = document.pop("host", None)
        if isinstance(host, dict):
            return [entry(document), entry(host)]
        return [entry(document), *([_from_words(spell(host), text)] if host else [])]
    except (ValueError, RecursionError) as error:
        raise OptionError(
            f'the target is not valid JSON ({error}); write it like {{"kind": "llvm"}}'
        ) from None


def _from_words(part: str, text: str) -> Written:
    try:
        kind, *words = shlex.split(part) or [""]
    except ValueError:
        raise OptionError(f"the target {text!r} has an open quote or escape; close it") from None
    options: dict[str, str] = {}
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise OptionError(
                f"cannot read {word!r} in the target {text!r}; give one kind and then its "
                "options, as in 'llvm -mcpu=haswell'"
            )
        key, equals, value = word.lstrip("-").partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("-") else "1"
        if key in options:
            raise OptionError(f"the target {text!r} gives -{key} twice; keep one")
        options[key] = value
    return kind, options
