"""What an archive says about its modules, in JSON's types. None of its code is run."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from mlfc.errors import ArchiveError, OptionError
from mlfc.mlf import KernelInfo, Module, Summary, TensorInfo, read_archive, read_summaries
from mlfc.mlf.description import is_shared_library, read_description
from mlfc.mlf.metadata import summarize, write_metadata
from mlfc.mlf.records import encode
from mlfc.profiling.record import TIME_FIGURES, Profile
from mlfc.support.wording import first_few
from mlfc.target.instruction_sets import instruction_set

_MAX_METADATA = 200

Report = dict[str, Any]
"""docs/cli.md lists the keys. What only mlfc records is None for an archive of TVM's."""


def describe(path: str | os.PathLike[str]) -> list[Report]:
    """A report on each module of an archive, with the `problem` that keeps it from loading."""
    if is_shared_library(path):
        module, _ = read_description(path)
        (summary,) = summarize(write_metadata([module], 0))
        return [{**_report(summary, module), "exported": None, "problem": None}]
    summaries = read_summaries(path)
    try:
        modules, problem = {module.name: module for module in read_archive(path)}, None
    except ArchiveError as error:
        modules, problem = {}, str(error)
    return [{**_report(x, modules.get(x.name)), "problem": problem} for x in summaries]


def _report(summary: Summary, module: Module | None) -> Report:
    kernels = {kernel.name: kernel for kernel in module.kernels} if module else {}
    report: Report = {
        "name": summary.name,
        "format_version": summary.version,
        "exported": summary.export_datetime,
        "targets": list(summary.targets),
        "instruction_set": module and instruction_set(module.target),
        "executors": list(summary.executors),
        "workspace_bytes": summary.workspace_bytes,
        "pools": encode(module.pools) if module else [],
        "stack_bytes": module and module.stack_bytes,
        "gcc_stack_bytes": module and module.gcc_stack_bytes,
        "io_bytes": summary.io_bytes,
        "state_bytes": summary.state_bytes,
        "states": [_tensor(x.tensor) for x in module.states] if module else [],
        "io_in_workspace": module and module.io_in_workspace,
        "constants_bytes": summary.constants_bytes,
        "sizes": encode((*module.input_sizes, *module.output_sizes)) if module else [],
        "buffers": encode(module.buffers) if module else [],
        "provenance": module and encode(module.provenance),
        "kernels": [
            {"name": name, "workspace_bytes": size, **_kernel(kernels.get(name))}
            for name, size in summary.operator_workspaces.items()
        ],
    }
    if module:
        inputs, outputs = (list(map(_tensor, x)) for x in (module.inputs, module.outputs))
    else:
        unknown = dict.fromkeys(
            ("shape", "dims", "quantization", "labels", "string_keys", "integer_keys")
        )
        inputs, outputs = (
            [{"name": name, "dtype": x.dtype, "bytes": x.size, **unknown} for name, x in sizes]
            for sizes in (summary.inputs.items(), summary.outputs.items())
        )
    return {**report, "inputs": inputs, "outputs": outputs}


def _kernel(info: KernelInfo | None) -> Report:
    return {key: info and encode(getattr(info, key)) for key in ("nodes", "calls", "operations")}


def _tensor(info: TensorInfo) -> Report:
    return {**encode(info), "bytes": info.nbytes}


def match_profile(reports: Sequence[Report], profile: Profile | None) -> list[Profile | None]:
    """For each module, the profile if it is that module's."""
    matches = [
        profile
        if profile
        and profile.module == report["name"]
        and profile.kernels.keys() == {kernel["name"] for kernel in report["kernels"]}
        else None
        for report in reports
    ]
    if profile and not any(matches):
        raise OptionError(
            "the profile has other kernels than the archive; take a new one with "
            "`mlfc run --save-profile`"
        )
    return matches


def overview(report: Report, profile: Profile | None) -> list[tuple[str, str]]:
    """The facts about a whole module, each with its label."""
    ram = "{workspace_bytes:,} bytes of workspace"
    if report["io_in_workspace"]:
        ram += ", which holds the inputs and outputs too"
    else:
        ram += "; inputs and outputs take {io_bytes:,}"
    if report["state_bytes"]:
        whose = " of the workspace" if "graph" in report["executors"] else " more"
        ram += "; the state takes {state_bytes:,}" + whose
    stack = "at most {stack_bytes:,} bytes on a microcontroller, or {gcc_stack_bytes:,} under gcc"
    title = "{name}, format {format_version}, exported {exported}"
    title = title if report["exported"] is not None else "{name}, a shared library"
    return [
        ("module", title.format(**report)),
        *(("target", target) for target in report["targets"]),
        *([("kernels", report["instruction_set"])] if report["instruction_set"] else []),
        ("executor", ", ".join(report["executors"]) or "none"),
        ("RAM", ram.format(**report)),
        *(("pool", "{name}: {size:,} of those bytes".format(**x)) for x in report["pools"]),
        *(
            [("stack", stack.format(**report))]
            if report["gcc_stack_bytes"] and report["stack_bytes"]
            else []
        ),
        ("flash", f"{report['constants_bytes']:,} bytes of constants, and the code"),
        *(
            (role, _tensor_text(x))
            for role in ("input", "output", "state")
            for x in report[f"{role}s"]
        ),
        *(("size", "{name}: {low} to {high}".format(**x)) for x in report["sizes"]),
        *(_provenance_rows(report["provenance"]) if report["provenance"] else []),
        *([("time", profile.summary())] if profile else []),
    ]


def _provenance_rows(provenance: Report) -> list[tuple[str, str]]:
    options = (f"{k}={v}" for k, v in provenance["options"].items() if v and k != "target")
    return [
        ("compiler", f"mlfc {provenance['mlfc_version']}"),
        ("model", f"SHA-256 {provenance['model_sha256']}"),
        *(("data", f"{name}: SHA-256 {x}") for name, x in provenance["data_sha256"].items()),
        ("options", " ".join(options)),
        *(
            ("metadata", f"{name}: {text[:_MAX_METADATA]}" + " ..." * (len(text) > _MAX_METADATA))
            for name, text in provenance["model_metadata"].items()
        ),
    ]


def kernel_label(name: str) -> str:
    """A kernel's name without the prefix that all of a module's kernels share."""
    return name.rpartition("_fused_")[2]


def figure_titles(profile: Profile | None) -> list[str]:
    """The titles of the numeric columns in a table of kernels."""
    return ["calls", "operations", "workspace", *(TIME_FIGURES if profile else ())]


def kernel_figures(kernel: Report, profile: Profile | None) -> list[str]:
    """A kernel's cells under `figure_titles`, in that order. One that is not known is blank."""
    figures = (len(kernel["calls"] or ()) or None, kernel["operations"], kernel["workspace_bytes"])
    times = profile.figures(kernel["name"]) if profile else []
    return ["" if x is None else f"{x:,}" for x in figures] + times


def _tensor_text(tensor: Report) -> str:
    text = f"{tensor['name']}: {tensor['dtype']}"
    if tensor["shape"] is not None:
        extents = (str(name or n) for name, n in zip_longest(tensor["dims"], tensor["shape"]))
        text += f" [{', '.join(extents)}]"
    text += f", {tensor['bytes']:,} bytes"
    if tensor["quantization"]:
        text += ", scale {scale:.7g}, zero point {zero_point}".format(**tensor["quantization"])
    if tensor["labels"]:
        text += f", positions among {first_few([*map(repr, tensor['labels'])], 5)}"
    if keys := tensor["string_keys"] or tensor["integer_keys"]:
        text += f", columns {first_few([*map(repr, keys)], 5)}"
    return text
