"""The settings that every template of generated code is rendered with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mlfc.mlf.names import c_comment, c_string

if TYPE_CHECKING:
    from jinja2 import Environment


def code_templates(package: str, **filters: Callable[..., Any]) -> "Environment":
    """Those in the package's `templates` folder. Each has the filters `comment` and `string`."""
    # Imported here so that a process which only runs archives does not pay for it.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"comment": c_comment, "string": c_string, **filters}
    return environment
