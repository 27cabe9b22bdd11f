"""Turns a TVM-style target string into a Target, settling its CPU and features."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from mlfc.errors import OptionError
from mlfc.target import amd_gpus, cpus, gpus, host, vulkan
from mlfc.target.cpus import BASE_CPUS, BASE_FEATURES, CPUS, FEATURES, UNUSED_FEATURES
from mlfc.target.microcontrollers import CORES, scalar_machine
from mlfc.target.parts import core_of
from mlfc.target.syntax import Written, split_targets
from mlfc.target.target import Machine, Target
from mlfc.target.triples import arch_of, check_platform, normalize

log = logging.getLogger("mlfc")

_LABELS = ("keys", "device", "model", "tag")
_OPTIONS = {
    "llvm": ("mtriple", "mcpu", "mattr", "num-cores", *_LABELS),
    "c": (
        "mcpu",
        "march",
        "workspace-byte-alignment",
        "constants-byte-alignment",
        "checks",
        "loop-bytes",
        *_LABELS,
    ),
    "cuda": ("arch", *gpus.LIMITS, *_LABELS),
    "rocm": ("mcpu", *gpus.LIMITS, *_LABELS),
    "opencl": (*gpus.LIMITS, *_LABELS),
    "vulkan": (*gpus.LIMITS, *vulkan.LIMITS, *vulkan.FEATURES, *_LABELS),
}
# TVM's options that would change nothing in what mlfc writes.
_IGNORED = ("libs", "opt-level", "mfloat-abi", "mabi", "system-lib", "link-params", "jit")
_HOSTS = ("c", "llvm")
# Of x86-64's 16 vector registers, a WebAssembly engine keeps one for itself.
# On 32-bit Arm, LLVM spills a tile that leaves none of the 16 free.
_REGISTERS = {"x86_64": 16, "aarch64": 32, "armv7": 15, "wasm32": 15}
# What a word in place of the kind may stand for.
_TARGETS = {
    **{name: f"llvm -mcpu={name}" for name in CPUS},
    **{name: f"c -mcpu={name}" for name in CORES},
    **{kind: kind for kind in _OPTIONS},
}


def parse_target(text: str | Target) -> Target:
    """The target that `text` describes, as `kind -key=value ...`, a list of those, or JSON."""
    if isinstance(text, Target):
        return text
    if not isinstance(text, str):
        raise OptionError(f"the target is {text!r}; give a string such as 'llvm' or 'c'")
    kind, options = _chosen(split_targets(text))
    for key in list(options):
        if key in _IGNORED or (kind == "vulkan" and key in vulkan.UNUSED_OPTIONS):
            log.warning("the target option -%s has no effect in mlfc", key)
            del options[key]
        else:
            _check_option(kind, key, options[key])
    if kind == "llvm":
        return _llvm_target(options)
    if kind == "cuda":
        options["arch"] = gpus.cuda_arch(options.get("arch"))
    if kind == "rocm":
        amd_gpus.check_options(options)
    if kind == "vulkan":
        vulkan.vulkan_limits(options)
    if kind != "c":
        options.setdefault("keys", f"{kind},gpu")
        return Target(kind, _canonical(options), (), gpus.gpu_machine(kind, options))
    _settle_core(options)
    return Target(kind, _canonical(options), (), scalar_machine(options))


def _settle_core(options: dict[str, str]) -> None:
    """C serves any core, so no name is an error. But a slip would silently halve the speed."""
    name, plus, extensions = options.get("mcpu", "").lower().partition("+")
    if not name or name in CORES or name in CPUS or re.fullmatch(r"cortex-[arx]\d+\w*", name):
        return
    if core := core_of(name):
        log.warning("-mcpu=%s means the core %s", options["mcpu"], core)
        options["mcpu"] = core + plus + extensions
    elif scalar_machine(options).dot_products == ("multiply",):
        log.warning(
            "mlfc does not know the core %r; %sit gets plain C. A Cortex-M is faster under the "
            "name of its core",
            options["mcpu"],
            _suggest(name, CORES),
        )


def _chosen(entries: list[Written]) -> Written:
    """The entry of a list that mlfc generates kernels for, with what the others say of its core."""
    *others, (kind, options) = entries
    if kind == "cmsis-nn":
        raise OptionError("cmsis-nn needs a host after it; write 'cmsis-nn -mcpu=cortex-m55, c'")
    if kind not in _OPTIONS:
        hint = _suggest(kind, _TARGETS, _TARGETS.__getitem__)
        raise OptionError(
            f"mlfc has no target kind {kind!r}; {hint}use 'llvm' for object code on x86-64, "
            "Arm and WebAssembly, 'c' for C source, or 'cuda', 'rocm', 'opencl' or 'vulkan' for "
            "a GPU"
        )
    for other, _ in others:
        if other not in (*_OPTIONS, "cmsis-nn"):
            raise OptionError(
                f"mlfc generates no code for {other!r}; leave it out of the target's list, and the "
                f"whole model is compiled for {kind}"
            )
    if not others:
        return kind, options
    (first, given), *rest = others
    if rest or first in _HOSTS or kind not in _HOSTS:
        raise OptionError(
            f"cannot compile for {', '.join(x for x, _ in entries)} together; give one target, or "
            "one of cmsis-nn, cuda, rocm, opencl and vulkan followed by the host, c or llvm"
        )
    if first == "cmsis-nn":
        log.warning("mlfc generates its own kernels for the core, and calls no CMSIS-NN")
        return kind, options | _cmsis_core(given, options)
    if options:
        log.warning("the options of %s have no effect: a GPU's host code is portable C", kind)
    return first, given


def _cmsis_core(library: dict[str, str], host: dict[str, str]) -> dict[str, str]:
    """The host's `-mcpu`, given CMSIS-NN's options. A host that names another core is believed."""
    for key in library.keys() - {"mcpu", "mattr", "debug_last_error", *_LABELS}:
        raise OptionError(f"the cmsis-nn target has no option -{key}; give -mcpu or -mattr")
    asked, own = library.get("mcpu", "").lower(), host.get("mcpu", "")
    own = "" if asked and own == "generic" else own
    core, *extensions = (own or asked).split("+")
    if asked and (host.get("march", "").startswith("rv") or asked.split("+")[0] != core.lower()):
        log.warning("cmsis-nn's -mcpu=%s has no effect, since the host names its own core", asked)
        if not own:
            return {}
    else:
        extensions += asked.split("+")[1:]
    extensions += re.findall(r"\+(nomve|nodsp)\b", library.get("mattr", ""))
    return {"mcpu": "+".join(dict.fromkeys([core, *extensions]))} if core else {}


def _check_option(kind: str, key: str, value: str) -> None:
    if key not in _OPTIONS[kind]:
        known = ", ".join(f"-{option}" for option in _OPTIONS[kind])
        raise OptionError(f"the {kind} target has no option -{key}; its options are {known}")
    if not re.fullmatch(r"[\w.,+:/= -]+", value):
        raise OptionError(
            f"the target option -{key} is {value!r}; give it a value made of letters, digits "
            "and the signs . , + - _ : / ="
        )
    number = int(value) if re.fullmatch(r"[0-9]{1,10}", value) else 0
    if key in ("num-cores", "loop-bytes", *gpus.LIMITS, *vulkan.LIMITS) and not number:
        raise OptionError(f"-{key} is {value!r}; give a whole number from 1 up")
    if key.endswith("alignment") and number.bit_count() != 1:
        raise OptionError(f"-{key} is {value!r}; give a power of two, such as 16")


def _canonical(options: dict[str, str]) -> tuple[tuple[str, str], ...]:
    rest = dict(options)
    default = "arm_cpu,cpu" if rest.get("device") == "arm_cpu" else "cpu"
    return (("keys", rest.pop("keys", default)), *sorted(rest.items()))


def _llvm_target(options: dict[str, str]) -> Target:
    changes = [change.strip() for change in options.pop("mattr", "").split(",") if change.strip()]
    triple, name = options.get("mtriple"), options.get("mcpu")
    if triple is None and name is None and all(change.startswith("-") for change in changes):
        name = "native"
    triple = normalize(triple) if triple else _default_triple(name)
    arch = arch_of(triple)
    check_platform(triple)
    name, features = _find_cpu(name, arch)
    for change in changes:
        features = _change_features(arch, features, change)

    own = cpus.cpus_of(arch)[name].features
    mattr = [f"+{f}" for f in sorted(features - own)] + [f"-{f}" for f in sorted(own - features)]
    options |= {"mtriple": triple, "mcpu": name} | ({"mattr": ",".join(mattr)} if mattr else {})
    machine = _machine(triple, name, features)
    return Target("llvm", _canonical(options), tuple(sorted(features)), machine)


def _default_triple(name: str | None) -> str:
    """This machine's triple, unless the CPU belongs to another architecture."""
    triple = host.host_triple()
    if name in CPUS and name != "generic" and CPUS[name].arch != arch_of(triple):
        return f"{CPUS[name].arch}-unknown-linux-gnu"
    if name not in CPUS and name in cpus.cpus_of("armv7"):
        return "armv7-unknown-linux-gnueabihf"
    return triple


def _find_cpu(name: str | None, arch: str) -> tuple[str, frozenset[str]]:
    if name == "native":
        if arch != arch_of(host.host_triple()):
            raise OptionError(
                f"-mcpu=native means this machine, which is not {arch}; name the CPU, or leave "
                "-mcpu out"
            )
        return host.host_cpu()
    if name is None or name == "generic":
        name = BASE_CPUS[arch]
    known = cpus.cpus_of(arch)
    if name in known:
        return name, known[name].features
    if name in CPUS:
        raise OptionError(
            f"-mcpu={name} is an {CPUS[name].arch} CPU, but -mtriple says {arch}; change one"
        )
    if name.startswith(("cortex-m", "cortex-r")):
        raise OptionError(f"the llvm target does not serve {name}; use 'c -mcpu={name}'")
    raise OptionError(
        f"mlfc does not know the CPU {name!r}; {_suggest(name, CPUS)}leave -mcpu out and list its "
        f"features with -mattr, or choose from {', '.join(sorted(known))}"
    )


def _change_features(arch: str, features: frozenset[str], change: str) -> frozenset[str]:
    feature, removed = change.lstrip("+-"), change.startswith("-")
    if feature not in FEATURES[arch]:
        if UNUSED_FEATURES[arch].fullmatch(feature):
            log.warning("-mattr=%s has no effect: mlfc's code does not depend on it", change)
            return features
        raise OptionError(
            f"mlfc does not know the {arch} feature {feature!r}; "
            f"{_suggest(feature, FEATURES[arch])}choose from {', '.join(FEATURES[arch])}"
        )
    if not removed:
        return cpus.with_implied(arch, [*features, feature])
    if feature == BASE_FEATURES[arch]:
        raise OptionError(f"{arch} code needs {feature}; for scalar code use the target 'c'")
    return cpus.without(arch, features, feature)


def _suggest(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"write {spell(close[0])!r} if you meant that, or else " if close else ""


def shared_by(target: Target, threads: int) -> Target:
    """The target with the caches that each of so many threads has, if it is this machine."""
    cpu = target.option("mcpu"), frozenset(target.features)
    if not (host.runs_here(target.triple) and cpu == host.host_cpu() and host.cache_sizes()):
        return target
    machine, siblings = target.machine, host.threads_on_a_core(threads)
    caches = machine.l1_bytes // siblings, machine.l2_bytes // siblings
    return replace(target, machine=replace(machine, l1_bytes=caches[0], l2_bytes=caches[1]))


def _machine(triple: str, name: str, features: frozenset[str]) -> Machine:
    cpu = cpus.with_features(cpus.cpus_of(arch_of(triple))[name], features)
    # Decided by what the target is and not by how it was written, so that its canonical text
    # reads back as the same target.
    is_host = host.runs_here(triple) and (name, features) == host.host_cpu()
    measured = host.cache_sizes() if is_host else {}
    width, vnni = cpus.vector_bytes(features), bool(features & {"avx512vnni", "avxvnni"})
    return Machine(
        vector_bytes=width,
        registers=32 if "avx512f" in features else _REGISTERS[cpu.arch],
        fma=bool(features & {"fma", "vfp4", "relaxed-simd"}) or cpu.arch == "aarch64",
        fma_per_cycle=cpu.fma_per_cycle,
        loads_per_cycle=cpu.loads_per_cycle,
        slow_last_cache=name in cpus.MESHED,
        l1_bytes=measured.get(1) or cpu.l1_bytes,
        l2_bytes=measured.get(2) or cpu.l2_bytes,
        dot_products=(
            *["vpdpbusd"] * vnni,
            *["pmaddubsw"]
            * (not vnni and {16: "ssse3", 32: "avx2", 64: "avx512bw"}[width] in features),
            *["sdot"] * ("dotprod" in features),
            *["dot_i16x8"] * ("simd128" in features),
            # ARMv7 has no sum of pairs of products, and too few registers to make one.
            "multiply" if cpu.arch == "armv7" else "pmaddwd",
        ),
        weight_price=2 if cpu.arch == "wasm32" else 0,
        matrix_products=tuple(
            product
            for feature, products in cpus.MATRIX_FEATURES.items()
            # Kernels ask for AMX's registers in Linux's way.
            if feature in features and ("linux" in triple or not feature.startswith("amx"))
            for product in products
        ),
    )
