"""`mlfc devices`: what can run a model, here or on a cluster."""

from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

from typer import Option


def list_devices(
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Check the devices of this Dask scheduler.")
    ] = None,
) -> None:
    """List and check the devices of this machine, or of a cluster."""
    if cluster is None:
        _list_local()
    else:
        _list_remote(cluster)


def _list_local() -> None:
    from mlfc.boards.board import BOARDS, BoardError, require_tools
    from mlfc.target import available_cores, parse_target

    rows = [("llvm", f"{parse_target('llvm')}, {available_cores()} cores")]
    for board in BOARDS:
        try:
            require_tools(board)
            rows.append((board.name, f"{board.target}, on QEMU's {board.machine}"))
        except BoardError as error:
            rows.append((board.name, f"missing: {error}"))
    _print(rows)


def _list_remote(address: str) -> None:
    from mlfc.tuning.cluster import Cluster
    from mlfc.tuning.trials import DeviceError

    with closing(Cluster(address)) as cluster:
        devices = cluster.devices()
    if not devices:
        raise DeviceError(
            f"the scheduler at {address} has no devices; add one with "
            f"`dask worker {address} --resources KEY=1`"
        )
    rows = [
        (x.name, ",".join(x.keys) or "-", "ok" if x.usable else "FAILED", x.description)
        for x in devices
    ]
    _print([("device", "keys", "check", "details"), *rows])
    if broken := [x for x in devices if not x.usable]:
        raise DeviceError(f"the device {broken[0].name} cannot measure: {broken[0].description}")


def _print(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
