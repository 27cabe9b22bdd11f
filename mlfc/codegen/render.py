"""Renders the templates of the code around the kernels."""

from functools import cache

import jinja2

from mlfc.mlf.templating import code_templates
from mlfc.support.forking import fork_waits


@cache
def _environment() -> jinja2.Environment:
    return code_templates("mlfc.codegen")


@fork_waits()
def render(template: str, /, **values: object) -> str:
    """The text of the file `<template>.jinja`, filled in with `values`."""
    return _environment().get_template(f"{template}.jinja").render(**values)
