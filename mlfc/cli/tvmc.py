"""Translates the flags that only `tvmc compile` has, so that its command lines keep working."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import typer
from typer.core import TyperCommand

from mlfc.cli.sizes import parse_pools
from mlfc.errors import OptionError
from mlfc.mlf import ALIGNMENT, POOL_NAME
from mlfc.target.syntax import join_targets, split_targets

log = logging.getLogger("mlfc")

Flags = Sequence[tuple[str, str]]

_SHORT = {"-O": "--opt-level"}
_SWITCH = re.compile(r"-v+|--(verbose|print-pass-times|mixed-precision|use-vm)")
_VALUED = re.compile(
    r"--(opt-level|model-format|disabled-pass|pass-config"
    r"|dump-offloads|print-ir-(before|after)|(target|executor-aot|executor-graph|workspace-pools)-[\w-]+"
    r"|(runtime|cross-compiler|desired-layout|mixed-precision|constant-pools)"
    r"(-[\w-]+)?)"
)
# The second and later values of the flags that take several words: layouts and Relay operators.
_FURTHER_VALUE = re.compile(r"[NOIHW][A-Z]{2,4}(:[A-Z]{3,5})?|(q?nn|image)\.(?!onnx$|tflite$)\w+")
_SIZE_HINT = "--workspace-pools-size-hint-bytes"
_ALIGNMENTS = {
    "--executor-aot-workspace-byte-alignment": "workspace-byte-alignment",
    "--executor-aot-constant-byte-alignment": "constants-byte-alignment",
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `mlfc.build` that tvmc's flags bear on. None is one that no flag has set."""

    target: str | list[str]
    executor: str
    interface: str | None
    workspace: str | None
    io_in_workspace: bool
    link_params: bool
    pools: dict[str, int | None] | None


class TvmcCommand(TyperCommand):
    """Sets tvmc's flags aside in `ctx.obj`. Their names form families, so none is declared."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, ctx.obj = split_flags(args)
        return super().parse_args(ctx, own)


def split_flags(arguments: Sequence[str]) -> tuple[list[str], Flags]:
    """The arguments that are mlfc's own, and tvmc's flags with their values."""
    own, flags, rest = [], [], list(arguments)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        flag, attached, value = word.partition("=")
        if word[:2] in _SHORT:
            flag, attached, value = _SHORT[word[:2]], word[2:], word[2:].removeprefix("=")
        if _SWITCH.fullmatch(word):
            flags.append((word, ""))
        elif _VALUED.fullmatch(flag):
            if not attached:
                if not rest or rest[0].startswith("--"):
                    raise typer.BadParameter("it needs a value", param_hint=flag)
                value = rest.pop(0)
            while flag.startswith("--desired-layout") and rest:
                if not _FURTHER_VALUE.fullmatch(rest[0]):
                    break
                value += f" {rest.pop(0)}"
            flags.append((flag, value))
        else:
            own.append(word)
    return own + rest, flags


def translate(flags: Flags, settings: Settings) -> dict[str, Any]:
    """`settings` as tvmc's flags change them. A flag that changes nothing gets a note."""
    for flag, value in flags:
        if refusal := _refusal(flag, value):
            raise OptionError(f"{_spell(flag, value)} is not supported: {refusal}")
    if all(flag != _SIZE_HINT for flag, _ in flags):
        settings = _lone_pool(settings)
    # What a flag only implies gives way to what another says outright, so it comes last.
    for flag, value in sorted(flags, key=lambda x: bool(_implied(*x))):
        settings = _apply(flag, value, settings)
    says_who_owns = settings.workspace or settings.pools or settings.io_in_workspace
    says_who_owns = says_who_owns or _sets_usmp(flags)
    if ("--runtime", "crt") in flags and _has_run_function(settings) and not says_who_owns:
        log.warning(
            "--runtime crt: the module holds its own workspace, as under USMP. If the firmware "
            "keeps an arena too, add --pass-config tir.usmp.enable=0 to use only that"
        )
    given = {name: value for name, value in asdict(settings).items() if value is not None}
    return {"pools": None, **given}


def _lone_pool(settings: Settings) -> Settings:
    """One pool with no size is the caller's workspace, under its usual name."""
    match list((settings.pools or {}).items()):
        case [(name, None)]:
            if name != POOL_NAME:
                log.warning(
                    "the header calls the pool %s, not %s, unless it has a size", POOL_NAME, name
                )
            return replace(settings, pools=None, workspace="caller")
    return settings


def _sets_usmp(flags: Flags) -> bool:
    return any(x == "--pass-config" and value.startswith("tir.usmp.enable=") for x, value in flags)


def _implied(flag: str, value: str) -> dict[str, Any]:
    """The form that the flag gives TVM's AOT run function."""
    key, _, switch = value.partition("=")
    if flag == "--runtime-crt-system-lib" and _is_on(value):
        return {"interface": "packed"}
    if (flag, key) == ("--pass-config", "tir.usmp.enable") and not _is_on(switch):
        return {"workspace": "allocated"}
    return {}


def _has_run_function(settings: Settings) -> bool:
    """Whether it has one whose form can be chosen, which a GPU's cannot."""
    kinds = {kind for x in _targets(settings) for kind, _ in split_targets(x)}
    return settings.executor == "aot" and kinds.isdisjoint({"cuda", "rocm", "opencl", "vulkan"})


def _refusal(flag: str, value: str) -> str | None:
    """Why the flag asks for a result that mlfc does not give, and what to do instead."""
    match flag:
        case "--model-format" if value not in ("onnx", "tflite"):
            return "mlfc reads ONNX and TFLite only; convert the model first"
        case "--runtime" if value not in ("crt", "cpp"):
            return "the runtimes are crt and cpp; leave it out"
        case "--mixed-precision":
            return "mlfc keeps the model's own types; convert the model first, or leave it out"
        case "--use-vm":
            return "mlfc has no virtual machine; use --executor aot or --executor graph"
        case "--executor-aot-link-params" if not _is_on(value):
            return "AOT code always holds its weights; use --executor graph for a parameter file"
        case "--constant-pools":
            return (
                "the weights stay in the generated code; to give them a section of their own, "
                "define TVMGEN_<MOD>_CONSTANTS_SECTION when you compile that"
            )
    return None


def _apply(flag: str, value: str, settings: Settings) -> Settings:
    key, _, switch = value.partition("=")
    implied = _implied(flag, value)
    is_open = all(getattr(settings, x) in (None, implied[x]) for x in implied)
    is_settled = settings.io_in_workspace or settings.pools
    if implied and is_open and _has_run_function(settings) and not is_settled:
        return replace(settings, **implied)
    match flag:
        case "--model-format":
            pass
        case "--runtime" if value == "crt":
            pass
        case "--runtime-crt-system-lib" if _is_on(value) and settings.executor != "aot":
            pass  # The other executors always have a registry.
        case "--executor-aot-interface-api":
            return replace(settings, interface=value)
        case "--executor-graph-link-params":
            return replace(settings, link_params=_is_on(value))
        case "--pass-config" if key == "tir.usmp.use_workspace_io" and _is_on(switch):
            return replace(settings, io_in_workspace=True)
        case _ if flag == _SIZE_HINT:
            pools, hints = settings.pools or {}, parse_pools(value, flag) or {}
            if None in hints.values() or not hints.keys() <= pools.keys():
                raise OptionError(
                    f"{_spell(flag, value)} is not the size of a pool; write NAME:SIZE, with a "
                    "name that --workspace-pools lists"
                )
            return replace(settings, pools=pools | hints)
        case _ if flag in _ALIGNMENTS:
            return _retargeted(settings, lambda x: _aligned(x, flag, value))
        case _ if flag.startswith("--target-") and flag != "--target-host":
            return _retargeted(settings, lambda x: _with_option(x, flag, value))
        case _:
            log.warning("%s has no effect in mlfc", _spell(flag, value))
    return settings


def _targets(settings: Settings) -> list[str]:
    return [settings.target] if isinstance(settings.target, str) else settings.target


def _retargeted(settings: Settings, change: Callable[[str], str]) -> Settings:
    targets = [change(x) for x in _targets(settings)]
    return replace(settings, target=targets if targets[1:] else targets[0])


def _aligned(target: str, flag: str, value: str) -> str:
    entries = split_targets(target)
    kind, options = next((x for x in entries if x[0] != "cmsis-nn"), entries[0])
    if kind == "c":
        options[_ALIGNMENTS[flag]] = value
    elif value in [str(1 << n) for n in range(ALIGNMENT.bit_length())]:
        log.warning("%s has no effect: %s modules align to %d bytes", flag, kind, ALIGNMENT)
    else:
        raise OptionError(
            f"{_spell(flag, value)} is not supported: {kind} modules align to {ALIGNMENT} bytes; "
            "leave it out"
        )
    return join_targets(entries)


def _with_option(target: str, flag: str, value: str) -> str:
    entries = split_targets(target)
    if flag.startswith("--target-cmsis-nn-") and len(entries) == 1:
        entries.insert(0, ("cmsis-nn", {}))
    for kind, options in entries:
        if flag.startswith(start := f"--target-{kind}-"):
            options[flag.removeprefix(start)] = value
            return join_targets(entries)
    raise OptionError(
        f"{flag} does not apply to the target {', '.join(kind for kind, _ in entries)}; change "
        "--target, or leave the flag out"
    )


def _is_on(value: str) -> bool:
    return value.lower() not in ("0", "false")


def _spell(flag: str, value: str) -> str:
    return f"{flag} {value}".rstrip()
