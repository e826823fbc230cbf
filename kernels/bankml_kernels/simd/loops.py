"""Loops compile as written: `range` stays a loop, and `unrolled` always disappears.

LLVM's own choice follows size thresholds that differ by CPU. A kernel's shifts, offsets and register arrays
only become constants and registers once its inner loops are gone, so that cannot be left to chance.
"""

import gc
from typing import Any

from llvmlite import ir
from numba.core import compiler, compiler_machinery, lowering, typed_passes
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.ir_utils import get_definition, guard
from numba.extending import register_jitable

from bankml_kernels.simd.vector import call


@register_jitable(forceinline=True)
def unrolled(count: int) -> range:
    """`range(count)` for a count known at compile time. Under a plain `numba.njit` it is only a range."""
    return range(count)


def _iterates_unrolled(function: Any, block: Any) -> bool:
    for step in block.find_exprs("iternext"):
        iterator = guard(get_definition, function, step.value)
        source = guard(get_definition, function, getattr(iterator, "value", None))
        is_call = getattr(source, "op", None) == "call"  # other expressions raise KeyError for `func`
        callee = guard(get_definition, function, source.func) if is_call else None
        return getattr(callee, "value", None) is unrolled
    return False


def _loop_id(module: ir.Module, hint: str) -> ir.MDValue:
    """LLVM wants a loop's metadata to begin with a reference to itself."""
    options = module.add_metadata([hint])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, options)
    return node


class _HintLoops(lowering.Lower):
    def pre_lower(self) -> None:
        super().pre_lower()
        if not self.fndesc.inline:
            # Or LLVM spills vectors at multiples of 16 bytes, across cache lines that vary by process.
            self.function.attributes.alignstack = 64
            self.function.attributes.add("nounwind")  # llvmlite omits an alignment that stands alone
        self._back_edges = {}
        graph = compute_cfg_from_blocks(self.blocks)
        marked = (label for label, block in self.blocks.items() if _iterates_unrolled(self.func_ir, block))
        to_unroll = {loop.header for label in marked for loop in graph.in_loops(label)[:1]}
        for loop in graph.loops().values():
            hint = "full" if loop.header in to_unroll else "disable"
            node = _loop_id(self.module, f"llvm.loop.unroll.{hint}")
            for label in loop.body:
                last = self.blocks[label].terminator
                if loop.header in last.get_targets():
                    self._back_edges[id(last)] = node

    def lower_inst(self, inst: numba_ir.Inst) -> None:
        node = self._back_edges.get(id(inst))
        if node is not None:
            # LLVM would fold an empty last block into the loop before it, hint and all. This emits no code.
            call(self.builder, "llvm.sideeffect", ir.VoidType(), [])
        super().lower_inst(inst)
        if node is not None:
            self.builder.block.terminator.set_metadata("llvm.loop", node)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LowerWithHints(typed_passes.NativeLowering):
    _name = "bankml_lower_with_loop_hints"
    lowering_class = _HintLoops


class LoopsAsWritten(compiler.CompilerBase):
    def compile_extra(self, function: Any) -> Any:
        """Most of what the compiler allocates lives on, so collecting meanwhile only costs time."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_LowerWithHints if step is typed_passes.NativeLowering else step, text)
            for step, text in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
