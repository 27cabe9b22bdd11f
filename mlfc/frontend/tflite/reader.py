"""Reads a TFLite flatbuffer into plain values."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tflite
from flatbuffers.number_types import Int32Flags

from mlfc.errors import Error, ModelError, UnsupportedError
from mlfc.frontend.tflite.annotations import annotations_of
from mlfc.frontend.tflite.flatbuffer import MISREAD, Flatbuffer, enum_names, flexbuffer_options
from mlfc.frontend.tflite.model import LiteFile, LiteGraph, LiteOperator, TensorSpec
from mlfc.frontend.tflite.tensors import TensorReader
from mlfc.relay_ir.tensors.tensor import expect
from mlfc.tir.dtype import INT8
from mlfc.tir.text import Names

_OPERATORS = enum_names(tflite.BuiltinOperator)
_OPTIONS = {x: enum_names(getattr(tflite, x)) for x in ("BuiltinOptions", "BuiltinOptions2")}
_ENUMS = {
    "fused_activation_function": enum_names(tflite.ActivationFunctionType),
    "padding": enum_names(tflite.Padding),
}
_VERSION = 3
_BUILTIN_CODE = 10
"""The field's place. Its generated reader misses a small code that the older field lacks."""


def read_tflite(data: bytes, path: Path | None = None) -> LiteFile:
    """The parsed model, whose bytes came from `path` if from any file."""
    try:
        return _Reader(Flatbuffer(data)).read(frozenset({path.resolve()} if path else ()))
    except (ModelError, *MISREAD) as error:
        cause = error if isinstance(error, ModelError) else "an offset, a length or a code is wrong"
        raise ModelError(
            f"{path or 'the data'} is a TFLite file that is cut short or damaged: {cause}; "
            "convert or download it again"
        ) from error


class _Reader:
    def __init__(self, file: Flatbuffer) -> None:
        self._file, self._model = file, tflite.Model.GetRootAs(file)
        version = self._model.Version()
        expect(version == _VERSION, f"its version is {version}, and not {_VERSION}")
        self._tensors, self._names = TensorReader(file, self._model), Names()
        self._codes = [_code(x) for x in file.tables(self._model, "OperatorCodes")]

    def read(self, sources: frozenset[Path]) -> LiteFile:
        file, model = self._file, self._model
        if b"COMPRESSION_METADATA" in [x.Name() for x in file.tables(model, "Metadata")]:
            raise UnsupportedError(
                "the model's tensors are compressed into look-up tables (COMPRESSION_METADATA); "
                "give the file that they were compressed from"
            )
        graphs = tuple(map(self._graph, file.tables(model, "Subgraphs")))
        expect(bool(graphs and graphs[0].outputs), "it has no graph with outputs")
        entries = file.tables(model, "SignatureDefs")
        signatures = tuple((_text(x.SignatureKey()), x.SubgraphIndex()) for x in entries)
        return LiteFile(graphs, sources, signatures, file, annotations_of(file, model))

    def _graph(self, graph: Any) -> LiteGraph:
        """What is unsupported in it is kept for later, so that operators are refused first."""
        tables = list(self._file.tables(graph, "Tensors"))
        specs: list[TensorSpec] = []
        unread: dict[TensorSpec, Error] = {}
        faults: list[Error] = []
        for table, name in zip(tables, self._tensor_names(graph, tables), strict=True):
            try:
                specs.append(self._tensors.read(table, name))
            except Error as error:
                error.args = (f"the tensor {name!r}: {error}",)
                if isinstance(error, ModelError):
                    raise
                specs.append(TensorSpec(name, (), INT8))
                unread[specs[-1]] = error

        def listed(table: Any, field: str, *, optional: bool = False) -> tuple[Any, ...]:
            numbers = self._file.vector(table, field).tolist()
            fits = all(-optional <= n < len(specs) for n in numbers)
            expect(fits, "it lists a tensor that does not exist")
            found = tuple(specs[n] if n >= 0 else None for n in numbers)
            faults.extend(unread[x] for x in found if x and x in unread)
            return found

        def operator(table: Any) -> LiteOperator:
            code, is_custom = self._codes[table.OpcodeIndex()]
            options = self._custom_options(table) if is_custom else self._options(table)
            if options is None:
                problem = f"the options of a {code} operator are no map; convert the model again"
                faults.append(ModelError(problem))
            inputs, outputs = listed(table, "Inputs", optional=True), listed(table, "Outputs")
            return LiteOperator(
                code, inputs, outputs, listed(table, "Intermediates"), options or {}
            )

        inputs, outputs = listed(graph, "Inputs"), listed(graph, "Outputs")
        operators = tuple(map(operator, self._file.tables(graph, "Operators")))
        return LiteGraph(inputs, outputs, operators, next(iter(faults), None))

    def _tensor_names(self, graph: Any, tables: Sequence[Any]) -> list[str]:
        """Each is unique in the file. The inputs and outputs that have names choose first."""
        given = [_text(x.Name()) for x in tables]
        roles = dict.fromkeys(self._file.vector(graph, "Inputs").tolist(), "input")
        for number in self._file.vector(graph, "Outputs").tolist():
            roles.setdefault(number, "output")
        ports = sorted((n for n in roles if 0 <= n < len(given)), key=lambda n: not given[n])
        order = dict.fromkeys([*ports, *range(len(given))])
        names = {n: self._names.fresh(given[n] or roles.get(n, f"tensor_{n}")) for n in order}
        return [names[n] for n in range(len(given))]

    def _custom_options(self, operator: Any) -> Mapping[str, Any] | None:
        if (start := operator.LargeCustomOptionsOffset()) > 1:
            data = self._file[start : start + operator.LargeCustomOptionsSize()]
        else:
            data = self._file.vector(operator, "CustomOptions").tobytes()
        return flexbuffer_options(data) if data else {}

    def _options(self, operator: Any) -> Mapping[str, Any]:
        """A table that is newer than the generated readers belongs to an operator that is too."""
        for union, kinds in _OPTIONS.items():
            kind = kinds.get(getattr(operator, f"{union}Type")(), "NONE")
            if kind != "NONE" and (stored := getattr(operator, union)()):
                table = getattr(tflite, kind)()
                table.Init(stored.Bytes, stored.Pos)
                return {name: self._option(table, x, name) for name, x in _fields(kind).items()}
        return {}

    def _option(self, table: Any, field: str, name: str) -> Any:
        if hasattr(table, f"{field}AsNumpy"):
            return self._file.vector(table, field).tolist()
        value = getattr(table, field)()
        return _ENUMS[name][value] if name in _ENUMS else value


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _code(entry: Any) -> tuple[str, bool]:
    """The operator's name, and whether it is a custom one."""
    number = max(entry.DeprecatedBuiltinCode(), entry._tab.GetSlot(_BUILTIN_CODE, 0, Int32Flags))
    if number == tflite.BuiltinOperator.CUSTOM:
        name = _text(entry.CustomCode())
        return f"custom {name}" if name in _OPERATORS.values() else name or "CUSTOM", True
    return _OPERATORS.get(number, f"builtin number {number}"), False


@functools.cache
def _fields(table: str) -> dict[str, str]:
    """The accessors of a generated class, by the schema's names."""
    plumbing = r"_.*|Init|GetRootAs.*|.*(HasIdentifier|AsNumpy|Length|IsNone)"
    fields = (x for x in vars(getattr(tflite, table)) if not re.fullmatch(plumbing, x))
    return {re.sub(r"(?<!^)(?=[A-Z])", "_", x).lower(): x for x in fields}
