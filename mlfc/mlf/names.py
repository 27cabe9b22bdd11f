"""Carries any text into C safely: as an identifier, a comment or a string literal."""

import re
from collections.abc import Sequence

from mlfc.errors import OptionError
from mlfc.mlf.module import POOL_NAME, Module, TensorInfo

AFTER_CALL = "MLFC_AFTER_CALL"
"""What the AOT executor calls after each kernel, with the number of the call. It does nothing,
unless a profiler defines it: in C it is a macro, and in an object a weak function."""

# The tar format and file systems both limit the names of the members that carry it.
_MAX_MODULE_NAME = 64

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    contract_assert decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast struct switch template
    this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned
    using virtual void volatile while xor xor_eq
"""
# Macros of the compiler or of headers that an application is likely to include before ours.
_MACROS = """
    BIG_ENDIAN BUFSIZ BYTE_ORDER CHAR_BIT CLOCKS_PER_SEC DEBUG EDOM EILSEQ EINVAL EOF ERANGE I
    INFINITY LITTLE_ENDIAN MAXFLOAT NAN NDEBUG NULL PDP_ENDIAN TVM_DLL complex errno i386
    imaginary linux math_errhandling noreturn stderr stdin stdout unix
"""
_RESERVED = re.compile(
    "|".join(f"{_KEYWORDS} {_MACROS}".split())
    + r"|(u?int\w*|char\d+|wchar|size|ptrdiff|float|double)_t"
    + r"|(U?INT\w*|[SU]?CHAR|U?SHRT|U?L?LONG|SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT|RAND|F?OPEN"
    + r"|FILENAME|TMP|PATH|MB_CUR|MB_LEN)_(MIN|MAX|WIDTH)"
)
# Whole families belong to the implementation or to us, so no suffix would free a name of them.
_BAD_START = re.compile(
    r"$|\d|_[A-Z_]|_$|tvmgen_|(TVMGEN|MLFC|M|FP|FLT|L?DBL|HUGE|MATH|SEEK|EXIT)_"
)
# A tensor of such a name would redefine one of the header's own macros.
_HEADER_MACROS = ("WORKSPACE", f"{POOL_NAME.upper()}_WORKSPACE_POOL")


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _sanitize(text: str) -> str:
    return re.sub(rb"[^A-Za-z0-9]", b"_", _utf8(text)).decode()


def _identifier(text: str) -> str:
    name = _sanitize(text)
    if _BAD_START.match(name):
        return f"t{name}"
    return f"{name}_" if _RESERVED.fullmatch(name) else name


def c_names(names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """An identifier for each name, valid in C and C++; all differ, even in upper case."""
    wishes = [_identifier(name) for name in names]
    taken = {*_HEADER_MACROS, *reserved}
    chosen: dict[int, str] = {}
    # Names that need no change choose first, and numbered ones last, so that a name which is
    # fine as it stands is never displaced by one that was made up.
    for i in sorted(range(len(names)), key=lambda i: wishes[i] != names[i]):
        if wishes[i].upper() not in taken:
            chosen[i] = wishes[i]
            taken.add(wishes[i].upper())
    for i, wish in enumerate(wishes):
        number = 0
        while i not in chosen:
            number += 1
            if (name := _identifier(f"{wish}_{number}")).upper() not in taken:
                chosen[i] = name
                taken.add(name.upper())
    return [chosen[i] for i in range(len(names))]


def is_pool_name(name: str) -> bool:
    """Whether it can be, as it stands, a member of `struct tvmgen_<mod>_workspace_pools`."""
    return _identifier(name) == name != "state"


def io_names(
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    output_names: str = "model",
    *,
    has_state: bool = False,
) -> tuple[list[str], list[str]]:
    """The members of the two structs, which share one set of macro names in the header."""
    reserved = ["STATE"] * has_state
    if output_names == "tvm":
        # These come first, so that an input of the same name is the one to give way.
        numbered = [f"output{n}" for n in range(len(outputs))] if len(outputs) > 1 else ["output"]
        names = c_names([*numbered, *(tensor.name for tensor in inputs)], reserved)
        return names[len(numbered) :], numbered
    names = c_names([tensor.name for tensor in (*inputs, *outputs)], reserved)
    return names[: len(inputs)], names[len(inputs) :]


def module_name(text: str) -> str:
    """The form of a module's name that symbols and the names of members carry."""
    name = _sanitize(text).lower() if isinstance(text, str) else ""
    if not 0 < len(name) <= _MAX_MODULE_NAME:
        raise OptionError(
            f"the module name is {text!r}; give text of 1 to {_MAX_MODULE_NAME} bytes, "
            "such as 'default'"
        )
    return name


def symbol_prefix(name: str) -> str:
    """What the C names of a module start with, such as `tvmgen_default`."""
    return f"tvmgen_{module_name(name)}"


def tvm_main_symbol(name: str) -> str:
    """The AOT executor's function of the inputs, the outputs and any pool of the caller's."""
    return f"{symbol_prefix(name)}___tvm_main__"


def main_symbol(name: str) -> str:
    """Where the function above takes no pool: the one that it passes its workspace to."""
    return f"{symbol_prefix(name)}_main"


def choice_symbol(name: str) -> str:
    """An `llvm` module's function that gives the number of the target for this CPU, or -1."""
    return f"{symbol_prefix(name)}_cpu_choice"


def pool_taking_symbol(module: Module) -> str:
    """Whichever of those two takes the inputs, the outputs, the pools and any state."""
    main = main_symbol(module.name)
    kernels = (x for path, x in module.files.items() if path.endswith(("_lib1.c", "_lib1.o")))
    is_there = any(re.search(rf"{main}\b".encode(), code) for code in kernels)
    return main if is_there else tvm_main_symbol(module.name)


def _escape(text: str, special: bytes) -> str:
    # Always three octal digits: a hexadecimal escape would swallow the digits that follow it.
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in special else f"\\{byte:03o}"
        for byte in _utf8(text)
    )


def c_string(text: str) -> str:
    """A string literal, quotes included, that holds `text` in UTF-8."""
    # The question mark could start a trigraph.
    return '"' + _escape(text, b'"\\?') + '"'


def c_comment(text: str) -> str:
    """A one-line comment, `/*` and `*/` included, that `text` cannot break out of."""
    # Consumers count each `void*` in a header, so that must not appear either.
    risky = re.compile(r"(?<=/)\*|\*(?=/)|(?<=void)\*|(?<=\?)\?")
    return "/* " + risky.sub(lambda sign: f"\\{ord(sign[0]):03o}", _escape(text, b"")) + " */"
