"""`mlfc inspect`: shows what is in an archive, without running any of it."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlfc.cli.files import check_destination
from mlfc.cli.terminal import node_list, print_table
from mlfc.files import replacing, writing
from mlfc.inspection import KERNEL_FIGURES, Report, describe, kernel_figures, overview

log = logging.getLogger("mlfc")


def inspect_archive(
    archive: Annotated[Path, Argument(metavar="MODEL.tar", show_default=False)],
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="REPORT.html", help="Also write a page with a memory map.")
    ] = None,
) -> None:
    """Show an archive's inputs, outputs, memory and kernels. It may be one of TVM's.

    \b
    mlfc inspect model.tar --json
    """
    reports = describe(archive)
    if html:
        # Imported here so that the other commands do not pay for the templates.
        from mlfc.page import render_page

        check_destination(html, archive)
        with writing(html), replacing(html) as file:
            file.write(render_page(archive.name, reports).encode(errors="replace"))
    if as_json:
        print(json.dumps({"modules": reports}, indent=2))
        return
    if problem := reports[0]["problem"]:
        log.warning("this is only what the metadata says, since `mlfc run` %s", problem)
    for number, report in enumerate(reports):
        print(end="\n" if number else "")
        _print_report(report)


def _print_report(report: Report) -> None:
    print_table(overview(report))
    rows = [(x["name"], *kernel_figures(x), node_list(x["nodes"] or ())) for x in report["kernels"]]
    print()
    print_table([("kernel", *KERNEL_FIGURES, "nodes"), *rows], [1, 2, 3])
