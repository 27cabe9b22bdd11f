"""`mlfc inspect`: shows what is in an archive, without running any of it."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from mlfc.cli import flags
from mlfc.cli.files import check_destinations
from mlfc.cli.terminal import node_list, print_table
from mlfc.mlf.archive import archive_files
from mlfc.mlf.records import encode
from mlfc.profiling.record import Profile, read_profile
from mlfc.reports.inspection import (
    Report,
    describe,
    figure_titles,
    kernel_figures,
    match_profile,
    overview,
)
from mlfc.support.files import replacing, writing

log = logging.getLogger("mlfc")


def inspect_archive(
    archive: flags.ArchivePath,
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="REPORT.html", help="Also write a page with a memory map.")
    ] = None,
    profile: Annotated[
        Path | None, Option(metavar="PROFILE.json", help="Add the times that `mlfc run` saved.")
    ] = None,
) -> None:
    """Show an archive's inputs, outputs, memory and kernels. It may be one of TVM's.

    \b
    mlfc inspect model.tar --json
    mlfc inspect model.tar --profile profile.json --html report.html
    """
    reports = describe(archive)
    profiles = match_profile(reports, read_profile(profile) if profile else None)
    modules = list(zip(reports, profiles, strict=True))
    if html:
        # Imported here so that the other commands do not pay for the templates.
        from mlfc.reports.page import render_page

        check_destinations([html], *archive_files(archive), profile)
        with writing(html), replacing(html) as file:
            file.write(render_page(archive.name, modules).encode(errors="replace"))
    if as_json:
        described = [{**report, "profile": encode(times)} for report, times in modules]
        print(json.dumps({"modules": described}, indent=2))
        return
    if problem := reports[0]["problem"]:
        log.warning("this is only what the metadata says, since `mlfc run` %s", problem)
    for number, (report, times) in enumerate(modules):
        print(end="\n" if number else "")
        _print_report(report, times)


def _print_report(report: Report, profile: Profile | None) -> None:
    print_table(overview(report, profile))
    titles = figure_titles(profile)
    rows = [
        (x["name"], *kernel_figures(x, profile), node_list(x["nodes"] or ()))
        for x in report["kernels"]
    ]
    print()
    print_table([("kernel", *titles, "nodes"), *rows], range(1, len(titles) + 1))
