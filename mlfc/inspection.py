"""What an archive says about its modules, in JSON's types. None of its code is run."""

import os
from typing import Any

from mlfc.errors import ArchiveError
from mlfc.mlf import Module, Summary, TensorInfo, read_archive, read_summaries
from mlfc.mlf.records import encode

Report = dict[str, Any]
"""docs/cli.md lists the keys. What only mlfc records is None for an archive of TVM's."""


def describe(path: str | os.PathLike[str]) -> list[Report]:
    summaries = read_summaries(path)
    try:
        modules, problem = {module.name: module for module in read_archive(path)}, None
    except ArchiveError as error:
        modules, problem = {}, str(error)
    return [{**_report(x, modules.get(x.name)), "problem": problem} for x in summaries]


def _report(summary: Summary, module: Module | None) -> Report:
    nodes = {kernel.name: list(kernel.nodes) for kernel in module.kernels} if module else {}
    report: Report = {
        "name": summary.name,
        "format_version": summary.version,
        "exported": summary.export_datetime,
        "targets": list(summary.targets),
        "executors": list(summary.executors),
        "workspace_bytes": summary.workspace_bytes,
        "io_bytes": summary.io_bytes,
        "constants_bytes": summary.constants_bytes,
        "sizes": encode((*module.input_sizes, *module.output_sizes)) if module else [],
        "kernels": [
            {"name": name, "workspace_bytes": size, "nodes": nodes.get(name)}
            for name, size in summary.operator_workspaces.items()
        ],
    }
    if module:
        inputs, outputs = (list(map(_tensor, x)) for x in (module.inputs, module.outputs))
    else:
        unknown = dict.fromkeys(("shape", "dims", "quantization"))
        inputs, outputs = (
            [{"name": name, "dtype": x.dtype, "bytes": x.size, **unknown} for name, x in sizes]
            for sizes in (summary.inputs.items(), summary.outputs.items())
        )
    return {**report, "inputs": inputs, "outputs": outputs}


def _tensor(info: TensorInfo) -> Report:
    return {**encode(info), "bytes": info.nbytes}
