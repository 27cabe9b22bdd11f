"""`mlfc project`: writes a bare-metal project for a board around an archive."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mlfc.cli import flags
from mlfc.runtime.model import read_module


def project_model(
    archive: flags.ArchivePath,
    board: Annotated[str, Option("--board", metavar="BOARD", help=flags.BOARD_HELP)],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    module_name: flags.ChosenModule = None,
) -> None:
    """Write a bare-metal project, and the model as a CMake library.

    \b
    mlfc project model.tar --board cortex-m4 -o firmware
    """
    # Imported here so that the other commands do not pay for the templates.
    from mlfc.boards import write_project

    write_project(read_module(archive, module_name), board, output)
    print(f"{output}: `make run` there builds and runs it; {output / 'model'} is a CMake library")
