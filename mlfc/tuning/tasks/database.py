"""Tuning records, and the JSON Lines files that keep them."""

import codecs
import errno
import json
import math
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from mlfc.errors import OptionError
from mlfc.support.forking import fork_waits

FORMAT_VERSION = 1
"""Raise it only if an old reader would misread a new record, and go on reading every older one."""

WRONG_ANSWER = "wrong answer"
"""The one failure that is evidence against a schedule. Any other may be the machine's."""

_CLEAR_GAIN = 0.9
"""The best of many noisy trials flatters itself, so one that was not timed again needs a margin."""


class Key(NamedTuple):
    """What a record is for: the hash of a kernel, the text of a target, and a number of threads."""

    kernel: str
    target: str
    threads: int


@dataclass(frozen=True)
class Record:
    """One measurement of one schedule. docs/tuning.md describes the fields."""

    kernel: str
    target: str
    threads: int
    family: str
    sizes: Sequence[int]
    sketch: str | None
    choices: Mapping[str, int]
    trace: Sequence[Sequence[Any]]
    default: bool = False
    cost: float | None = None
    default_cost: float | None = None
    error: str | None = None
    verdict: bool = False
    time: float = field(default_factory=time.time)
    estimated: bool = False

    @property
    def key(self) -> Key:
        return Key(self.kernel, self.target, self.threads)

    @property
    def wrong(self) -> bool:
        return WRONG_ANSWER in (self.error or "") and not self.default

    def same_schedule(self, other: "Record") -> bool:
        return json.dumps(self.trace) == json.dumps(other.trace)

    @property
    def ratio(self) -> float:
        """The cost as a share of the default's, which was measured in turn with it."""
        if self.error is not None:
            return math.inf
        if self.default or not (self.cost and self.default_cost):
            return 1.0
        return self.cost / self.default_cost


class Database:
    """Records in memory. A subclass keeps them elsewhere too, by extending `commit`."""

    sources: Sequence[Path] = ()
    """The files that the records were read from, by their real paths."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._records: dict[Key, list[Record]] = defaultdict(list)
        for record in records:
            self._records[record.key].append(record)

    def commit(self, record: Record) -> None:
        self._records[record.key].append(record)

    def records(self, key: Key | None = None) -> list[Record]:
        if key is None:
            return [record for group in self._records.values() for record in group]
        return list(self._records.get(key, ()))

    def valid(self, key: Key) -> list[Record]:
        """Those that succeeded, unless their schedule has given a wrong answer since."""
        records = self.records(key)
        wrong = [x for x in records if x.wrong]
        return [
            x
            for x in records
            if x.error is None and not any(y.time >= x.time and y.same_schedule(x) for y in wrong)
        ]

    def top_k(self, key: Key, k: int) -> list[Record]:
        """The best trials that succeeded, best first, of those with costs of the latest's kind."""
        trials = [x for x in self.valid(key) if not x.verdict]
        estimated = any(x.estimated for x in sorted(trials, key=lambda x: x.time)[-1:])
        return sorted((x for x in trials if x.estimated == estimated), key=lambda x: x.ratio)[:k]

    def chosen(self, key: Key) -> Record | None:
        """The latest verdict. If tuning stopped before one, a clear winner or else the default."""
        if verdicts := [x for x in self.valid(key) if x.verdict]:
            return max(reversed(verdicts), key=lambda x: x.time)
        trials = self.top_k(key, len(self.records(key)))
        return next((x for x in trials if x.default or x.ratio < _CLEAR_GAIN), None)


class JSONDatabase(Database):
    """A file that is only ever appended to, or a folder in which each writer has its own.

    A path that does not exist is a folder if it has no suffix, or ends in a slash.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise OptionError(f"records is {path!r}; give the path of a file or a folder")
        self.path = Path(path)
        named_as_folder = os.fspath(path).endswith(os.sep) or not self.path.suffix
        try:
            folder = self.path.is_dir() or (create and named_as_folder and not self.path.exists())
            # Appending is not atomic on a network file system, so writers do not share a file.
            self._file = self.path / f"{uuid.uuid4().hex}.jsonl" if folder else self.path
            if create:
                self._file.parent.mkdir(parents=True, exist_ok=True)
            if create and not folder:
                self._file.open("ab").close()
            files = record_files(self.path)
            lines = [line for file in files for line in _lines(file)]
            self.sources = [file.resolve() for file in files]
        except OSError as error:
            raise self._failure("open", error) from error
        records = [record for line in lines if (record := _parse(line))]
        self.unreadable = len(lines) - len(records)
        """How many lines are torn, foreign, or of a later version."""
        super().__init__(records)

    def commit(self, record: Record) -> None:
        entry = {"version": FORMAT_VERSION, **vars(record), "choices": dict(record.choices)}
        line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        try:
            with self._file.open("ab+") as file:
                _lock(file.fileno())
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" + line if torn else line)
        except OSError as error:
            raise self._failure("write", error) from error
        super().commit(record)

    def _failure(self, verb: str, error: OSError) -> OptionError:
        return OptionError(
            f"cannot {verb} the tuning records {self.path}: {error.strerror}; check the path "
            "and its access"
        )


def _lock(descriptor: int) -> None:
    """Until the file is closed. On a system without locks, each line is still one append."""
    # It imports asyncio, which a build that only reads records should not wait for.
    with fork_waits():
        from filelock import lock_descriptor
    try:
        lock_descriptor(descriptor)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise


def as_database(records: str | os.PathLike[str] | Database, *, create: bool) -> Database:
    """A database as it is, or the `JSONDatabase` at a path."""
    return records if isinstance(records, Database) else JSONDatabase(records, create=create)


def contents(database: Database) -> object:
    """All that a build can learn from the records, as plain values."""
    chosen = map(database.chosen, dict.fromkeys(record.key for record in database.records()))
    return database.records(), list(chosen), getattr(database, "unreadable", 0)


def record_files(path: Path) -> list[Path]:
    """The files that hold the records at `path`: itself, or the `.jsonl` files of a folder."""
    # Editors and file servers keep hidden files of their own beside those of the user.
    return sorted(path.glob("[!.]*.jsonl")) if os.path.isdir(path) else [path]


def _lines(file: Path) -> list[str]:
    data = file.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise OptionError(f"{file} is in UTF-16, and tuning records are not; save it as UTF-8")
    stripped = (x.decode(errors="replace").strip("\ufeff\0\t ") for x in data.splitlines())
    lines = [line for line in stripped if line and not line.startswith(("#", "//"))]
    # Even a torn or foreign record starts as JSON. A bracket alone starts an indented document.
    alien = lines and (not lines[0].startswith(("{", "[")) or (lines[1:] and len(lines[0]) == 1))
    if alien and not any(map(_parse, lines)):
        raise OptionError(
            f"{file} does not hold tuning records, one on each line; name a file of `mlfc tune`"
        )
    return lines


def _parse(line: str) -> Record | None:
    try:
        entry = json.loads(line)
        if entry["version"] != FORMAT_VERSION:
            return None
        record = Record(**{x.name: entry[x.name] for x in fields(Record) if x.name in entry})
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return record if _is_sound(record) else None


def _is_sound(record: Record) -> bool:
    costs = [x for x in (record.cost, record.default_cost) if x is not None]
    return (
        all(isinstance(x, str) for x in (record.kernel, record.target, record.family))
        and all(isinstance(x, str | None) for x in (record.sketch, record.error))
        and all(isinstance(x, list) for x in (record.sizes, record.trace))
        and all(isinstance(x, bool) for x in (record.default, record.verdict, record.estimated))
        and isinstance(record.choices, dict)
        and all(type(x) is int for x in (record.threads, *record.sizes, *record.choices.values()))
        and all(isinstance(x, int | float) and 0 <= x < 1e300 for x in (record.time, *costs))
    )
