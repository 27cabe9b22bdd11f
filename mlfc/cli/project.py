"""`mlfc project`: writes an archive as a project for a board, or as an ecosystem's library."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from mlfc.cli import flags
from mlfc.runtime.loading import read_module


def project_model(
    context: Context,
    archive: flags.ArchivePath,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    board: Annotated[str | None, Option("--board", metavar="BOARD", help=flags.BOARD_HELP)] = None,
    kind: Annotated[
        str | None, Option("--kind", metavar="KIND", help="arduino, zephyr, esp-idf or cmsis-pack.")
    ] = None,
    module_name: flags.ChosenModule = None,
) -> None:
    """Write a bare-metal project for a board, or a library for your own firmware.

    \b
    mlfc project model.tar --board cortex-m4 -o firmware
    mlfc project model.tar --kind zephyr -o modules/model
    """
    # Imported here so that the other commands do not pay for the templates.
    from mlfc.boards import write_project
    from mlfc.boards.kinds import write_library

    if board is not None and kind is not None:
        context.fail("With '--kind', that ecosystem's tools choose the board; drop '--board'.")
    elif kind is not None:
        print(f"{output}: {write_library(read_module(archive, module_name), kind, output)}")
    elif board is not None:
        write_project(read_module(archive, module_name), board, output)
        library = output / "model"
        print(f"{output}: `make run` there builds and runs it; {library} is a CMake library")
    else:
        context.fail("Missing option '--board' or '--kind'.")
