"""The text form of graphs."""

from collections.abc import Iterable, Iterator

from mlfc.relay_ir.graph import FusedGraph, Graph, Origin
from mlfc.tir.text import Names, declaration, kernel_text, stage_text


def graph_text(graph: Graph | FusedGraph) -> str:
    """The graph for people to read: its inputs, its constants, its stages or calls, its outputs."""
    names = Names()
    lines = [f"input {declaration(port.buffer, names)}  # {port.name!r}" for port in graph.inputs]
    lines += [f"const {declaration(buffer, names)}" for buffer in graph.constants]
    if isinstance(graph, Graph):
        lines += [stage_text(node.stage, names) + _credit(node.origins) for node in graph.nodes]
    else:
        lines += _calls(graph, names)
    lines += [f"output {names(x.buffer)} as {list(x.shape)}  # {x.name!r}" for x in graph.outputs]
    return "\n".join(lines) + "\n"


def _calls(graph: FusedGraph, names: Names) -> Iterator[str]:
    kernels = {x: f"k{n}" for n, x in enumerate(dict.fromkeys(c.kernel for c in graph.calls))}
    for kernel, name in kernels.items():
        yield kernel_text(kernel, name, Names())
    for call in graph.calls:
        results = ", ".join(declaration(buffer, names) for buffer in call.results) or "check"
        args = ", ".join(map(names, call.args))
        yield f"{results} = {kernels[call.kernel]}({args}){_credit(call.origins)}"


def _credit(origins: Iterable[Origin]) -> str:
    return "  # " + ", ".join(f"{origin.op} {origin.name!r}" for origin in origins)
