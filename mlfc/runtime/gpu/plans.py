"""Finds the launches of a GPU module, and the weights that they need, under either executor."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import ArchiveError
from mlfc.mlf import Module
from mlfc.mlf.device import STATUS_BYTES, DeviceCode, Launch, Plan, constants_member
from mlfc.mlf.graph import NO_OPERATION, graph_member, read_graph
from mlfc.mlf.module import first_state
from mlfc.runtime.gpu.device import DriverError
from mlfc.runtime.graph import graph_params, member, port_storages

Weights = dict[int, NDArray[np.uint8]]
"""By their offsets in the block."""


def read_plan(module: Module, code: DeviceCode) -> tuple[Plan, Weights]:
    """A module's launches, checked against its block, and its weights by their offsets there."""
    if code.plan:
        constants = np.frombuffer(member(module, constants_member(module.name)), np.uint8)
        plan, weights = code.plan, {0: constants}
    else:
        plan, weights = _from_graph(module, code)
    places = [*plan.ports, plan.status, *(x for launch in plan.launches for x in launch.args)]
    if not (
        len(plan.ports) == sum(map(len, module.port_bytes))
        and all(0 <= place < plan.size for place in places)
        and all(0 <= launch.kernel < len(code.kernels) for launch in plan.launches)
        and all(min(x.grid, x.block) > 0 <= x.shared_bytes for x in code.kernels)
        and _has_its_images(code, plan)
        and _has_its_words(code, plan)
        and (code.state is not None) == bool(module.states)
        and 0 <= (code.state or 0) <= plan.size - module.state_bytes
    ):
        raise ArchiveError(f"the launches of {module.name!r} are damaged; build the archive again")
    return plan, weights | first_values(module, code)


def first_values(module: Module, code: DeviceCode) -> Weights:
    """What a reset writes to the block, and loading does too."""
    first = np.frombuffer(first_state(module.states), np.uint8)
    return {} if code.state is None else {code.state: first}


def _checks(code: DeviceCode, plan: Plan) -> list[Launch]:
    return [launch for launch in plan.launches if code.kernels[launch.kernel].status]


def status_words(code: DeviceCode, plan: Plan) -> range:
    """The offsets of the words in which launches report failed checks."""
    count = len(_checks(code, plan))
    count = count if code.defers_checks else min(count, 1)
    return range(plan.status, plan.status + count * STATUS_BYTES, STATUS_BYTES)


def _has_its_words(code: DeviceCode, plan: Plan) -> bool:
    words, taken = status_words(code, plan), [x.args[-1:] for x in _checks(code, plan)]
    return words.stop <= plan.size and all(x == (y,) for x, y in zip(taken, cycle(words)))


def _has_its_images(code: DeviceCode, plan: Plan) -> bool:
    if code.kind != "vulkan":
        return bool(code.images)
    shaders = {x.symbol: x for x in code.shaders}
    return (
        len(code.images) == len(code.shaders)
        and all(x.symbol in shaders for x in code.kernels)
        and all(min(len(x.bindings), 1) <= x.descriptors <= len(x.bindings) for x in code.shaders)
        and all(
            0 <= x.argument < len(launch.args)
            and 0 <= x.start < x.start + x.size <= plan.size - launch.args[x.argument]
            for launch in plan.launches
            for x in shaders[code.kernels[launch.kernel].symbol].bindings
        )
    )


class Stretch(NamedTuple):
    """Launches with no wait between them, and what a run returns for each word that they set."""

    launches: list[Launch]
    statuses: list[int]


def stretches(code: DeviceCode, plan: Plan) -> list[Stretch]:
    """All the launches as one stretch, unless those that follow a check may rely on it."""
    found = [Stretch([], [])]
    for launch in plan.launches:
        found[-1].launches.append(launch)
        if status := code.kernels[launch.kernel].status:
            found[-1].statuses.append(status)
            if not code.defers_checks:
                found.append(Stretch([], []))
    return [x for x in found if x.launches]


def boundaries(code: DeviceCode, plan: Plan, weights: Weights) -> list[int]:
    """The offsets that no buffer reaches across, in order, from the block's start to its end."""
    places = {*plan.ports, plan.status, *(x for launch in plan.launches for x in launch.args)}
    if code.plan:
        # Only in this workspace do buffers of different sizes take turns in the same memory.
        start, stop = (
            weights[0].size if code.state is None else code.state,
            min(plan.ports, default=plan.status),
        )
        places = {start, *(x for x in places if not start < x < stop)}
    return sorted({0, *(x for x in places if x <= plan.status), plan.size})


def allocations(boundaries: Sequence[int], limit: int, name: str) -> list[int]:
    """The fewest of the boundaries that cut the block into parts of at most `limit` bytes.

    `name` is the driver's for that limit.
    """
    cuts = [0]
    for start, stop in pairwise(boundaries):
        if stop - start > limit:
            raise DriverError(
                f"a tensor or the workspace takes {stop - start} bytes, and the device allocates "
                f"at most {limit} at once ({name}); compile for a smaller batch, or with the graph "
                "executor, which keeps tensors apart"
            )
        if stop - cuts[-1] > limit:
            cuts.append(start)
    return [*cuts, boundaries[-1]]


def part_at(cuts: Sequence[int], offset: int) -> int:
    """The number of the allocation that holds a place of the block."""
    return bisect_right(cuts, offset) - 1


def pieces(cuts: Sequence[int], offset: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """For each allocation that a copy meets: its number, the offsets in both, and the bytes."""
    for part, (start, stop) in enumerate(pairwise(cuts)):
        first, end = max(start, offset), min(stop, offset + size)
        if first < end:
            yield part, first - start, first - offset, end - first


def _from_graph(module: Module, code: DeviceCode) -> tuple[Plan, Weights]:
    graph = read_graph(member(module, graph_member(module.name)))
    offsets, status = graph.lay_out(graph.storage_sizes, least=1)
    status += -status % STATUS_BYTES
    numbers = {kernel.name: number for number, kernel in enumerate(code.kernels)}
    entries, launches, word = graph.entries, [], status
    for node in graph.nodes:
        # A node without outputs only pads the list.
        if node.function in (None, NO_OPERATION) or not (node.inputs or node.outputs):
            continue
        if node.function not in numbers:
            raise ArchiveError(f"the code of {module.name!r} lacks {node.function}; build it again")
        args = [offsets[x.storage] for x in (*(entries[n] for n in node.inputs), *node.outputs)]
        number = numbers[node.function]
        if code.kernels[number].status:
            args.append(word)
            word += STATUS_BYTES * code.defers_checks
        launches.append(Launch(number, tuple(args)))
    ports = tuple(offsets[storage] for storage in port_storages(graph, module))
    weights = {offsets[storage]: data for storage, data in graph_params(graph, module).items()}
    return Plan(max(word, status + STATUS_BYTES), ports, status, tuple(launches)), weights
