"""Keeps what a whole model compiled to in the cache, with the notes that compiling it logged."""

import hashlib
import io
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from mlfc.frontend.common.fingerprint import Fingerprint
from mlfc.support import notes
from mlfc.support.cache import Cache

_on_miss: ContextVar[Callable[[], None]] = ContextVar("on_miss", default=lambda: None)


@contextmanager
def on_miss(call: Callable[[], None]) -> Iterator[None]:
    """For a caller that wants to hear when a build of its own is about to compile."""
    token = _on_miss.set(call)
    try:
        yield
    finally:
        _on_miss.reset(token)


class ModelEntry:
    """The entry for one model under some settings. Without a cache it is always empty."""

    def __init__(self, cache: Cache | None, source: object, *settings: object) -> None:
        self._cache, self._key = cache, ""
        self._model = Fingerprint(source)
        self._data: dict[str, str | None] = {}
        self._notes: Collection[notes.Note] = ()
        if cache and self._model.decides_code:
            with suppress(pickle.PicklingError, AttributeError, OSError, TypeError, ValueError):
                self._key = _hash([self._model.digest, *settings])

    def get(self) -> tuple[Any, frozenset[Path]] | None:
        """The value and the model's files, if its external data too is as it was."""
        if not (self._cache and self._key and (stored := self._cache.get(self._key))):
            return None
        value, data, heard, said = stored
        if not notes.levels() <= heard or self._model.data_digests(data) != data:
            return None
        notes.repeat(said)
        return value, self._model.files(data)

    @contextmanager
    def recording(self, locations: Collection[str]) -> Iterator[None]:
        """For the block that compiles the model, whose external data is at `locations`."""
        _on_miss.get()()
        self._data = self._model.data_digests(locations)
        with notes.recording() as self._notes:
            yield

    def digests(self, content: object) -> tuple[str, dict[str, str]]:
        """The hashes of what is being recorded. `content` stands in for a pipe, which is spent."""
        data = {name: digest for name, digest in self._data.items() if digest}
        return self._model.digest or Fingerprint(content).digest or "", data

    def put(self, value: object) -> None:
        """Keep what the block made, unless a file changed under it."""
        if self._cache:
            if self._key and self._model.is_current():
                self._cache.put(self._key, (value, self._data, notes.levels(), list(self._notes)))
            self._cache.trim()


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An array that is read on demand may pickle as its path."""
        is_lazy = hasattr(type(value), "__array__") and not isinstance(
            value, np.ndarray | np.generic
        )
        return (np.asarray, (np.asarray(value),)) if is_lazy else NotImplemented


def _hash(value: object) -> str:
    pickler = _ValuePickler(stream := io.BytesIO(), 4)
    # Without its memo, a pickle does not depend on which equal objects are the same one.
    pickler.fast = True
    pickler.dump(value)
    return hashlib.sha256(stream.getbuffer()).hexdigest()
