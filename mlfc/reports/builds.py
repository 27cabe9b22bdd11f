"""A build that is ready to run frames, on this machine or on an emulated board."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlfc.library import Library
from mlfc.mlf import Module
from mlfc.runtime import load
from mlfc.runtime.inputs import check_names
from mlfc.runtime.labels import as_tensor, from_tensor
from mlfc.support.arrays import Arrays


@dataclass(frozen=True)
class Build:
    """A library, and where it runs."""

    library: Library
    threads: int | None
    board: str | None

    @property
    def module(self) -> Module:
        return self.library.module

    def stream(self, frames: Sequence[Arrays]) -> Iterator[Arrays]:
        """What `Model.run` gives for each frame in turn, from the first state."""
        if self.board is None:
            return map(load(self.library, threads=self.threads).run, frames)
        # Imported here so that a run on this machine does not pay for the templates.
        from mlfc.boards import stream_on_board

        runs = stream_on_board(self.module, self.board, map(self._as_tensors, frames))
        ports = self.module.outputs
        return ({x.name: from_tensor(run.outputs[x.name], x) for x in ports} for run in runs)

    def _as_tensors(self, frame: Arrays) -> Arrays:
        check_names(frame, ports := self.module.inputs)
        return frame | {x.name: as_tensor(frame[x.name], x) for x in ports if x.labels or x.keys}
