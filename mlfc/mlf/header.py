"""Renders `tvmgen_<mod>.h`, the C interface of a module under the AOT executor."""

from functools import cache
from typing import TYPE_CHECKING

from mlfc.mlf.module import Module
from mlfc.mlf.names import c_names, io_names, symbol_prefix
from mlfc.mlf.templating import code_templates
from mlfc.support.forking import fork_waits

if TYPE_CHECKING:
    from jinja2 import Template


@fork_waits()
def render_header(
    module: Module,
    *,
    caller_owns_pool: bool = False,
    allocates: bool = False,
    output_names: str = "model",
) -> str:
    """The header's text. The caller owns a pool that holds the inputs and outputs in any case."""
    inputs, outputs = io_names(
        module.inputs, module.outputs, output_names, has_state=bool(module.states)
    )
    sizes = (*module.input_sizes, *module.output_sizes)
    return _template().render(
        module=module,
        prefix=symbol_prefix(module.name),
        inputs=list(zip(inputs, module.inputs, strict=True)),
        outputs=list(zip(outputs, module.outputs, strict=True)),
        pool=caller_owns_pool or module.io_in_workspace,
        allocates=allocates,
        checks_cpu=module.target.startswith("llvm"),
        io_in_workspace=module.io_in_workspace,
        sizes=list(zip(c_names([size.name for size in sizes]), sizes, strict=True)),
    )


@cache
def _template() -> "Template":
    return code_templates("mlfc.mlf").get_template("header.h.jinja")
