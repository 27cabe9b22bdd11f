"""The AOT executor: one function that makes every call of the program, and its interfaces."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlfc.codegen.executors.packed import (
    as_tensor,
    call_kernel,
    make_packed,
    parameters,
    port_tensors,
)
from mlfc.codegen.interface import header_text, outline, port_names
from mlfc.codegen.memory import Pool, lifetimes
from mlfc.codegen.memory.pools import outside_bytes, plan_pools
from mlfc.codegen.memory.stack import stack_bytes
from mlfc.codegen.options import Options
from mlfc.codegen.ports import size_infos
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import EntryFile, Executable, HostPrinter, Stack, kernel_infos
from mlfc.codegen.states import state_values
from mlfc.codegen.variants import shared_constants
from mlfc.errors import OptionError
from mlfc.mlf import AFTER_CALL, POOL_NAME, BufferInfo, PoolInfo
from mlfc.mlf.names import choice_symbol, main_symbol, tvm_main_symbol
from mlfc.target.triples import is_bare_metal, pointer_bytes, struct_return_bytes
from mlfc.tir.dtype import INT32, UINT8
from mlfc.tir.expr import Buffer, Expr, Var, address, call, const, op
from mlfc.tir.indexing import round_up
from mlfc.tir.passes.packed_abi import dtype_fields
from mlfc.tir.stmt import Evaluate, Function, If, Return, Stmt, seq

_ARENA_ALIGNMENT = 16
"""TVM's stack allocator rounds the start of its arena, and each request, up to this."""


def aot_executable(program: Program, printer: HostPrinter, options: Options) -> Executable:
    """The program as one main function over a planned workspace, behind the chosen interface."""
    programs = program, *program.fallbacks
    plans = [plan_pools(*pair) for pair in zip(programs, options.variants, strict=True)]
    pools = [replace(same[0], size=max(x.size for x in same)) for same in zip(*plans, strict=True)]
    infos = _pool_infos(program, pools, options)
    constants, stand_ins = shared_constants(programs)
    addresses = printer.addresses(constants)
    places = {buffer: addresses[stand_in] for buffer, stand_in in stand_ins.items()}
    symbol = (tvm_main_symbol if options.caller_owns_workspace else main_symbol)(options.name)
    mains = [aot_main(x, symbol, plan, places) for x, plan in zip(programs, plans, strict=True)]
    main, *_ = callers = _dispatching(mains, options) if program.fallbacks else mains
    size = _stated_size(program, sum(pool.size for pool in pools), options)
    values = _interface_values(program, main, pools, options)
    stack: Stack = None, None
    if (options.target.kind, options.interface) == ("c", "c"):
        wrappers = 1 + bool(values["owner"]) + bool(values["keeps_state"])
        stack = stack_bytes(main, program.kernels, wrappers, options.target.machine)
    if options.interface == "packed":
        entry = _packed_interface(program, main, values, printer, options)
    else:
        header = header_text(outline(program, options, size, infos, stack), options)
        entry = EntryFile("run", {**values, "header": header})
    kernels = {function: code for x in programs for function, code in x.code.items()}
    code = printer.code(entry, kernels, callers, constants)
    names = [step.function.name for step in program.calls]
    buffers = tuple(
        BufferInfo(pool.offsets[x], x.nbytes, max(first, 0), min(last, len(names) - 1), number)
        for x, (first, last) in lifetimes(program, with_ports=options.io_in_workspace).items()
        for number, pool in enumerate(pools)
        if x in pool.offsets
    )
    return Executable(code, size, kernel_infos(program.calls, names), buffers, infos, stack)


def _dispatching(mains: Sequence[Function], options: Options) -> list[Function]:
    """A function with their name that calls the one for this CPU, and then they, renamed."""
    first, choice = mains[0], call(choice_symbol(options.name), INT32)
    renamed = [replace(x, name=f"{x.name}_t{n}") for n, x in enumerate(mains)]
    *better, last = (_forwarding(first.name, x.name, first.params).body for x in renamed)
    cases = (If(op("eq", choice, n), body) for n, body in enumerate(better))
    return [replace(first, body=seq(*cases, last)), *renamed]


def _pool_infos(program: Program, pools: Sequence[Pool], options: Options) -> tuple[PoolInfo, ...]:
    """Those that the options name."""
    infos = tuple(
        PoolInfo(name, x.size) for (name, _), x in zip(options.pools, pools, strict=False)
    )
    ports = {name.upper() for names in port_names(program, options) for name in names}
    if taken := [x.name for x in infos if f"{x.name.upper()}_WORKSPACE_POOL" in ports]:
        raise OptionError(f"the pool {taken[0]} would share its macro with a tensor; rename it")
    return infos


def aot_main(
    program: Program, name: str, pools: Sequence[Pool], constants: Mapping[Buffer, Expr]
) -> Function:
    """It takes the inputs, the outputs, the pools, and then the state if there is one."""
    ports = {
        port.buffer: replace(port.buffer, name=f"{role}{number}", shape=(port.buffer.size,))
        for role, group in (("input", program.inputs), ("output", program.outputs))
        for number, port in enumerate(group)
    }
    blocks = {Buffer(f"workspace{n or ''}", (x.size,), UINT8): x for n, x in enumerate(pools)}
    places = {x: address(block, at) for block in blocks for x, at in blocks[block].offsets.items()}
    places |= {**constants, **{buffer: address(param) for buffer, param in ports.items()}}
    state = Buffer("state", (program.state_bytes,), UINT8)
    places |= {buffer: address(state, x.offset) for buffer, x in program.state_of.items()}
    body: list[Stmt] = []
    for number, step in enumerate(program.calls):
        body.append(call_kernel(step, (places[buffer] for buffer in step.buffers)))
        body.append(Evaluate(call(AFTER_CALL, INT32, const(number))))
    return Function(name, (*ports.values(), *blocks, *[state] * bool(program.states)), seq(*body))


def _allocation(workspace: int, options: Options) -> int:
    """The bytes to ask an allocator for, which may align them less than the kernels need."""
    return workspace and workspace + options.workspace_alignment - 1


def _stated_size(program: Program, workspace: int, options: Options) -> int:
    """Firmware makes its allocator's arena of this size, and need not align it."""
    if options.workspace != "allocated" or not workspace:
        return workspace
    size = round_up(_allocation(workspace, options), _ARENA_ALIGNMENT) + _ARENA_ALIGNMENT
    needed = size + outside_bytes(program, options)
    if options.max_ram is not None and needed > options.max_ram:
        raise OptionError(
            f"with room for its allocator to align it, the model needs {needed:,} bytes of "
            "RAM; raise max_ram to that, or use a static workspace"
        )
    return size


def _interface_values(
    program: Program, main: Function, pools: Sequence[Pool], options: Options
) -> dict[str, object]:
    """What a template needs in order to implement a run function."""
    places = {x: (n, at) for n, pool in enumerate(pools) for x, at in pool.offsets.items()}
    inputs, outputs = (
        [(name, places.get(x.buffer)) for name, x in zip(members, ports, strict=False)]
        for members, ports in zip(
            port_names(program, options), (program.inputs, program.outputs), strict=True
        )
    )
    # Both ports of sizes point into one struct, in which the caller's members come first.
    given = len(size_infos(program.inputs))
    carriers = ("inputs", program.inputs, 0), ("outputs", program.outputs, given)
    caller_has_state = options.caller_owns_workspace and options.interface == "c"
    keeps_state = bool(program.states) and not caller_has_state
    return {
        "prefix": options.prefix,
        "main": main,
        "port_count": len(program.inputs) + len(program.outputs),
        # What takes the ports and a workspace. Where the state is static, it passes that on.
        "callee": f"{options.prefix}_with_state" if keeps_state else main.name,
        "state": state_values(program),
        "keeps_state": keeps_state,
        # The function that has a workspace of its own: static, unless there is an allocation.
        "owner": None if options.caller_owns_workspace else tvm_main_symbol(options.name),
        "allocation": 0 if options.workspace == "static" else _allocation(pools[0].size, options),
        "bare_metal": is_bare_metal(options.target.triple),
        "pointer_bytes": pointer_bytes(options.target.triple),
        "struct_return_bytes": struct_return_bytes(options.target.triple),
        "inputs": inputs,
        "outputs": outputs,
        "sizes": {role: first for role, ports, first in carriers if size_infos(ports)},
        "pools": [PoolInfo(x, y.size) for x, y in zip(options.pool_names, pools, strict=True)],
        "has_pools": bool(options.pools),
        "alignment": options.workspace_alignment,
        "caller_owns_pool": options.caller_owns_workspace,
        "io_in_workspace": options.io_in_workspace,
    }


def _packed_interface(
    program: Program,
    main: Function,
    values: Mapping[str, object],
    printer: HostPrinter,
    options: Options,
) -> EntryFile:
    """The run function takes the inputs, the outputs, and then any pool that the caller has.

    TVM's AOT executor passes an unset tensor for each pool that the descriptor lists. So that lists
    none, and a run that is given no pool allocates one.
    """
    tensors, run = port_tensors(program), f"{options.prefix}_run"
    described = []
    for role, names, ports in zip(
        ("inputs", "outputs"),
        port_names(program, options),
        (program.inputs, program.outputs),
        strict=True,
    ):
        forms = ((tensors[x.buffer].shape, dtype_fields(x.buffer.dtype)) for x in ports)
        described.append((role, [(name, *form) for name, form in zip(names, forms, strict=True)]))
    values = {**values, "described": described, "names": [f"{options.prefix}_get_c_metadata", run]}
    if not options.caller_owns_workspace:
        params = parameters(tensors, tensors.values())
        functions = [_forwarding(run, tvm_main_symbol(options.name), list(params))]
    else:
        pool, owner = main.params[len(tensors)], f"{options.prefix}_allocate_and_run"
        assert isinstance(pool, Buffer)
        params = parameters([*tensors, pool], [*tensors.values(), as_tensor(pool, POOL_NAME)])
        functions = [
            _forwarding(f"{run}_with_pool", str(values["callee"]), list(params)),
            _forwarding(f"{run}_without_pool", owner, list(params)[:-1]),
        ]
        values |= {
            "owner": owner,
            "with_pool": functions[0].name,
            "without_pool": functions[1].name,
        }
    return EntryFile("packed", values, make_packed(functions, params, printer, options))


def _forwarding(name: str, callee: str, params: Sequence[Buffer | Var]) -> Function:
    args = (address(x) if isinstance(x, Buffer) else x for x in params)
    return Function(name, tuple(params), Return(call(callee, INT32, *args)))
