"""`mlfc devices`: what can run a model, here or on a cluster."""

from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

from typer import Option

from mlfc.cli.terminal import print_table

_HEADINGS = ("device", "name", "driver", "kHz", "units", "warp", "threads", "shared", "target")


def list_devices(
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Check the devices of this Dask scheduler.")
    ] = None,
) -> None:
    """List and check the devices of this machine, or of a cluster.

    \b
    mlfc devices
    mlfc devices --cluster 192.168.1.2:8786
    """
    if cluster is None:
        _list_local()
    else:
        _list_remote(cluster)


def _list_local() -> None:
    from mlfc.boards.board import BOARDS, BoardError, require_tools
    from mlfc.runtime.gpu import cuda, opencl, rocm
    from mlfc.runtime.gpu.device import DriverError
    from mlfc.runtime.gpu.vulkan import devices as vulkan

    table: list[Sequence[str]] = [_HEADINGS, _cpu_row()]
    rows = []
    for kind, find in (
        ("cuda", cuda.devices),
        ("rocm", rocm.devices),
        ("opencl", opencl.devices),
        ("vulkan", vulkan.devices),
    ):
        try:
            for number, info in enumerate(find()):
                table.append((f"{kind}:{number}", *(str(x or "-") for x in info)))
        except DriverError as error:
            rows.append((kind, f"missing: {error}"))
    print_table(table)
    print()
    for board in BOARDS:
        try:
            require_tools(board)
            rows.append((board.name, f"{board.target}, on QEMU's {board.machine}"))
        except BoardError as error:
            rows.append((board.name, f"missing: {error}"))
    print_table(rows)


def _cpu_row() -> Sequence[str]:
    import llvmlite.binding as llvm
    import psutil

    from mlfc.target import available_cores, parse_target

    try:
        clock = psutil.cpu_freq()
    except (AttributeError, NotImplementedError, OSError):
        clock = None
    khz = str(round((clock.max or clock.current) * 1000)) if clock else "-"
    version, cores = ".".join(map(str, llvm.llvm_version_info)), str(available_cores())
    name, target = llvm.get_host_cpu_name(), str(parse_target("llvm"))
    return "cpu", name, f"LLVM {version}", khz, cores, "-", cores, "-", target


def _list_remote(address: str) -> None:
    from mlfc.tuning.cluster import Cluster, worker_command
    from mlfc.tuning.measuring.measure import DeviceError

    with closing(Cluster(address)) as cluster:
        devices = cluster.devices()
    if not devices:
        raise DeviceError(
            f"the scheduler at {address} has no devices; add one with "
            f"`{worker_command(address, 'KEY')}`"
        )
    rows = [
        (x.name, ",".join(x.keys) or "-", "ok" if x.usable else "FAILED", x.description)
        for x in devices
    ]
    print_table([("device", "keys", "check", "details"), *rows])
    if broken := [x for x in devices if not x.usable]:
        raise DeviceError(f"the device {broken[0].name} cannot measure: {broken[0].description}")
