"""`mlfc inspect`: shows what is in an archive, without running any of it."""

import json
import logging
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlfc.cli.terminal import node_list, print_table
from mlfc.inspection import Report, describe

log = logging.getLogger("mlfc")


def inspect_archive(
    archive: Annotated[Path, Argument(metavar="MODEL.tar", show_default=False)],
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show an archive's inputs, outputs, memory and kernels. It may be one of TVM's.

    \b
    mlfc inspect model.tar --json
    """
    reports = describe(archive)
    if as_json:
        print(json.dumps({"modules": reports}, indent=2))
        return
    if problem := reports[0]["problem"]:
        log.warning("this is only what the metadata says, since `mlfc run` %s", problem)
    for number, report in enumerate(reports):
        print(end="\n" if number else "")
        _print_report(report)


def _print_report(report: Report) -> None:
    ram = "{workspace_bytes:,} bytes of workspace; inputs and outputs take {io_bytes:,}"
    print_table(
        [
            ("module", "{name}, format {format_version}, exported {exported}".format(**report)),
            *(("target", target) for target in report["targets"]),
            ("executor", ", ".join(report["executors"]) or "none"),
            ("RAM", ram.format(**report)),
            ("flash", f"{report['constants_bytes']:,} bytes of constants, and the code"),
            *((role, _tensor_text(x)) for role in ("input", "output") for x in report[f"{role}s"]),
            *(("size", "{name}: {low} to {high}".format(**x)) for x in report["sizes"]),
        ]
    )
    rows = [
        (x["name"], f"{x['workspace_bytes']:,}", node_list(x["nodes"] or ()))
        for x in report["kernels"]
    ]
    print()
    print_table([("kernel", "workspace", "nodes"), *rows], [1])


def _tensor_text(tensor: Report) -> str:
    text = f"{tensor['name']}: {tensor['dtype']}"
    if tensor["shape"] is not None:
        extents = (str(name or n) for name, n in zip_longest(tensor["dims"], tensor["shape"]))
        text += f" [{', '.join(extents)}]"
    text += f", {tensor['bytes']:,} bytes"
    if tensor["quantization"]:
        text += ", scale {scale:.7g}, zero point {zero_point}".format(**tensor["quantization"])
    return text
