"""Renders the templates of the code around the kernels."""

from functools import cache

import jinja2

from mlfc.mlf import c_comment, c_string


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlfc.codegen"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"comment": c_comment, "string": c_string}
    return environment


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(f"{template}.jinja").render(**values)
