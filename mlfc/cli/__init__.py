"""The `mlfc` command: its subcommands, and how notes and errors reach the terminal."""

import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from mlfc.cli.compile import compile_model
from mlfc.cli.devices import list_devices
from mlfc.cli.project import project_model
from mlfc.cli.run import run_model
from mlfc.cli.tune import tune_model
from mlfc.cli.tvmc import TvmcCommand
from mlfc.errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Rich would take the brackets of a shape for markup.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile", cls=TvmcCommand)(compile_model)
app.command("run")(run_model)
app.command("tune")(tune_model)
app.command("project")(project_model)
app.command("devices")(list_devices)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"mlfc {version('mlfc')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Compile ONNX models to Model Library Format archives, and run them."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits: 0 on success, 1 on an error and 2 on wrong usage."""
    notes = logging.StreamHandler(sys.stderr)
    notes.setFormatter(logging.Formatter("note: %(message)s"))
    log = logging.getLogger("mlfc")
    log.addHandler(notes)
    level = log.level
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="mlfc")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        log.removeHandler(notes)
        log.setLevel(level)
