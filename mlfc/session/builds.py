"""The builds of a session's model: those that are loaded, those in the cache, and new ones.

The cache lists what was built for a model, so that a later process starts from the widest build.
Only a miss imports `onnx` or the compiler.
"""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mlfc.build import build
from mlfc.errors import InputError, ModelError, OptionError, UnsupportedError
from mlfc.frontend.common.binding import BlanketBound
from mlfc.frontend.common.fingerprint import Fingerprint
from mlfc.frontend.common.model_entry import on_miss
from mlfc.frontend.common.signature import ModelSignature
from mlfc.library import Library
from mlfc.runtime import Model, load
from mlfc.session.source import HeldModel
from mlfc.session.widening import Feeds, Specialisation, budget, exactly, widenings
from mlfc.support.cache import open_cache
from mlfc.support.forking import fork_waits

log = logging.getLogger("mlfc")

_MAX_LISTED, _MAX_LOADED = 256, 32
_MAX_LOADED_BYTES = 2 << 30
"""Each build has its own weights. The newest two stay loaded whatever their size."""
_MAX_VALUE_SIZE = 64
"""Axes, sizes and modes are scalars or short lists. Anything larger is data."""
_FIRST_LIMIT, _LAST_LIMIT, _LIMIT_GROWTH = 1 << 10, 1 << 24, 4
_EXCEEDED = "exceeds the bound"
"""In the message of each check that holds a size to its limit."""


class _Loaded(NamedTuple):
    inputs: Specialisation
    model: Model
    size: int


class Builds:
    """Runs a model, on a build that it finds or makes for the feeds."""

    def __init__(
        self, model: HeldModel, threads: int, bounds: Mapping[str, Sequence[int]] | None
    ) -> None:
        self._model, self._threads, self._bounds = model, threads, bounds
        fingerprint = Fingerprint(model.source())
        self._digest = fingerprint.digest
        self._cache = open_cache() if fingerprint.decides_code else None
        self.signature = self._read_signature()
        self._listed: list[Specialisation] = []
        self._loaded: Sequence[_Loaded] = ()
        """Newest first. It is replaced and never changed, so that a run needs no lock."""
        self._locks: dict[int, threading.RLock] = {}
        """By process, since a fork lacks the thread that may have held its parent's."""

    def run(self, feeds: Feeds, limit: int = 0) -> dict[str, Any]:
        """While one thread compiles, the others wait only if they need a new build too.

        `limit` is the least that the build may have for the sizes which data decides.
        """
        if not (loaded := self._loaded_for(feeds, limit)):
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                loaded = self._loaded_for(feeds, limit) or self._load(feeds, limit)
        try:
            return loaded.model.run({x.name: feeds[x.name] for x in loaded.model.inputs})
        except InputError as error:
            if not (0 < loaded.inputs.limit < _LAST_LIMIT and _EXCEEDED in str(error)):
                raise
        return self.run(feeds, loaded.inputs.limit * _LIMIT_GROWTH)

    def _loaded_for(self, feeds: Feeds, limit: int) -> _Loaded | None:
        fitting = (x for x in self._loaded if x.inputs.limit >= limit and x.inputs.takes(feeds))
        return next(fitting, None)

    def _read_signature(self) -> ModelSignature:
        key = f"signature {self._digest}"
        signature: ModelSignature | None = self._cache.get(key) if self._cache else None
        if signature is None:
            with fork_waits():
                from mlfc.frontend.onnx.signature import read_signature
            signature = read_signature(self._model.source())
            if self._cache:
                self._cache.put(key, signature)
        return signature

    def _load(self, feeds: Feeds, limit: int) -> _Loaded:
        key = f"builds {self._digest} {self._threads} {self._bounds!r}"

        def listed() -> list[Specialisation]:
            """Another process may have added some."""
            stored = (self._cache and self._cache.get(key)) or ()
            return _without_narrower([*self._listed, *stored])

        self._listed = listed()
        fitting = (x for x in self._listed if x.takes(feeds))
        inputs = max(fitting, key=lambda x: (x.limit, x.breadth), default=None)
        if inputs and inputs.limit >= limit:
            library = self._build(inputs, feeds)
        else:
            roomier = inputs and replace(inputs, limit=limit)
            inputs, library = self._specialised(roomier, feeds) if roomier else self._widened(feeds)
            self._listed = _without_narrower([inputs, *listed()])
            if self._cache:
                self._cache.put(key, self._listed)
        model = load(library, threads=self._threads)
        size = library.module.constants_bytes + library.module.workspace_bytes
        others = (x for x in self._loaded if not inputs.includes(x.inputs))
        loaded = [_Loaded(inputs, model, size), *others][:_MAX_LOADED]
        while len(loaded) > 2 and sum(x.size for x in loaded) > _MAX_LOADED_BYTES:
            loaded.pop()
        self._loaded = loaded
        return loaded[0]

    def _widened(self, feeds: Feeds) -> tuple[Specialisation, Library]:
        last = next((x for x in self._listed if x.has_form_of(feeds)), None)
        if last is None:
            return self._specialised(exactly(feeds, self.signature.parameters), feeds)
        choices: list[Specialisation] = []
        for choice in widenings(last, feeds):
            choices += [choice] * all(x.ranges != choice.ranges for x in choices)
        for choice in choices[:-1]:
            try:
                inputs, library = self._specialised(choice, feeds)
            except (ModelError, OptionError, UnsupportedError) as error:
                log.warning("%s cannot take those ranges: %s", self._model.name, error)
                continue
            # The estimate is too low where memory grows faster than the inputs do.
            if choice is not choices[0] or inputs.memory <= 2 * budget(last, feeds):
                return inputs, library
        return self._specialised(choices[-1], feeds)

    def _specialised(self, inputs: Specialisation, feeds: Feeds) -> tuple[Specialisation, Library]:
        """A build that also has whatever values or limit the compiler turns out to need."""
        while True:
            try:
                library = self._build(inputs, feeds)
            except UnsupportedError as error:
                if not (settled := self._settled(error, inputs, feeds)):
                    raise
                inputs = settled
            else:
                module = library.module
                memory = module.workspace_bytes + sum(x.nbytes for x in module.outputs)
                return replace(inputs, memory=memory), library

    def _settled(
        self, error: UnsupportedError, inputs: Specialisation, feeds: Feeds
    ) -> Specialisation | None:
        """What to try next, if anything could end the error."""
        with fork_waits():
            from mlfc.frontend.common.arguments import UnknownValueError
        names: Sequence[str] = ()
        count = 1
        if isinstance(error, UnknownValueError):
            names, count = error.inputs, error.tensor.size
        # Data is new in every run, so it is never compiled in.
        short = (inputs.ranks.get(x, 2) < 2 and feeds[x].size <= _MAX_VALUE_SIZE for x in names)
        with_values = inputs.with_values(names, feeds) if names and all(short) else None
        # One limit serves many values, but a whole shape of such limits takes too much memory.
        may_bound = "bounds=" in str(error) and not (self._bounds or inputs.limit)
        if may_bound and (with_values is None or (type(count) is int and count == 1)):
            return replace(inputs, limit=_FIRST_LIMIT)
        return with_values

    def _build(self, inputs: Specialisation, feeds: Feeds) -> Library:
        with on_miss(partial(log.warning, "mlfc is compiling %s for %s", self._model.name, inputs)):
            return build(
                self._model.source(),
                shapes=inputs.shapes,
                dims=inputs.dims,
                # A copy, since the library may keep it.
                constants={name: feeds[name].copy() for name in inputs.values},
                bounds=BlanketBound(inputs.limit) if inputs.limit else self._bounds,
                threads=self._threads,
            )


def _without_narrower(listed: Iterable[Specialisation]) -> list[Specialisation]:
    kept: list[Specialisation] = []
    for inputs in listed:
        if not any(x.includes(inputs) for x in kept):
            kept = [*(x for x in kept if not inputs.includes(x)), inputs]
    return kept[:_MAX_LISTED]
