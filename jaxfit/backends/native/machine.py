"""This processor, and the compiling of LLVM IR for it."""

import ctypes
import os
import threading
from functools import partial

from llvmlite import binding as llvm

from jaxfit.runtime import compile

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
FEATURES = llvm.get_host_cpu_features()
WIDTH = 8 if FEATURES.get("avx512f") else 4  # lanes in a vector

# A fork waits for a compile to end, so that the child inherits no lock that is held.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=getattr(_compiling, "_at_fork_reinit", _compiling.release),
    )
kept = partial(compile.kept, lock=_compiling)


def _machine(level: int = 1) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    name = llvm.get_host_cpu_name()
    return target.create_target_machine(name, FEATURES.flatten(), level, jit=True)


_MACHINE = _machine()  # One that has compiled holds most of a megabyte, so all kernels share it.


def object_code(text: str, machine: llvm.TargetMachine) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The code is in vector form already, and LLVM's usual passes only take time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(1)))
        return machine.emit_object(module)


class Library:
    """Machine code, which is freed with this object. A `quick` one is slower, but made sooner."""

    def __init__(self, text: str, quick: bool = False) -> None:
        with _compiling:
            code = object_code(text, _machine(0) if quick else _MACHINE)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)


def check_execution() -> None:
    """Raise where this process can't run code that it has compiled, as under SELinux."""
    llvm.check_jit_execution()
    library = Library("define i32 @one() { ret i32 1 }")
    if not (address := library.address("one")) or ctypes.CFUNCTYPE(ctypes.c_int32)(address)() != 1:
        raise OSError("compiled code doesn't run")
