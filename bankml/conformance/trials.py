"""All that one version of a user's kernel has been through: first the guards, then the check."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bankml.conformance.check import check_on_any_cpu, model_cases
from bankml.conformance.guards import guard, usual_cases
from bankml.conformance.op_check import SHARING, check_op
from bankml.conformance.ops import SPECS, op_cases
from bankml.conformance.ops.spec import NamedCall
from bankml.conformance.result import Conformance, Shape, failed
from bankml.errors import KernelFaultError, log
from bankml.matmul.conformance_cases import cases
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel

# Packers meet new shapes on several threads at once.
one_at_a_time = threading.RLock()


def check_shapes(kernel: Kernel | OpKernel, shapes: Collection[Shape], usual: bool) -> Conformance:
    """On a model's `shapes`, after the `usual` cases if they are wanted."""
    if isinstance(kernel, OpKernel):
        return check_op(kernel, _op_cases(kernel, shapes, usual))
    first = cases(kernel.format, kernel.tile_rows) if usual else ()
    return check_on_any_cpu(kernel, [*first, *model_cases(kernel, shapes)])


def _op_cases(kernel: OpKernel, shapes: Collection[Shape], usual: bool) -> Iterable[NamedCall]:
    if kernel.op == SHARING:
        return []
    first = SPECS[kernel.op].usual_shapes if usual else ()
    return op_cases(kernel.op, dict.fromkeys([*first, *sorted(shapes)]))


@dataclass(eq=False)
class Trials:
    """A failure on any shape stays in `results`: what is wrong on one model is not right on the next."""

    kernel: Kernel | OpKernel
    results: list[Conformance] = field(default_factory=list)
    _met: set[Shape] = field(default_factory=set)
    _warned: bool = False

    def meet(self, shapes: Collection[Shape]) -> None:
        """Raises KernelFaultError if the kernel is not safe on them."""
        with one_at_a_time:
            new, usual = {shape for shape in shapes if not self._covers(shape)}, not self.results
            if not (new or usual):
                return
            if isinstance(self.kernel, OpKernel):
                self._guard(_op_cases(self.kernel, new, usual))
            else:
                self._guard([*(usual_cases(self.kernel) if usual else ()), *model_cases(self.kernel, new)])
            self.results.append(check_shapes(self.kernel, new, usual))
            self._met |= new

    def meet_calls(self, calls: Sequence[NamedCall]) -> None:
        """The same, for these very calls of an op."""
        assert isinstance(self.kernel, OpKernel)
        with one_at_a_time:
            self._guard(calls)
            self.results.append(check_op(self.kernel, calls))

    def condemn(self, problem: str) -> None:
        """For what a race finds on a model's own weights."""
        self.results.append(failed(self.kernel, problem))

    def warn_if_wrong(self) -> None:
        """A wrong kernel may run, so that its effect can be studied, but never without a word."""
        failures = [failure for result in self.results for failure in result.failures]
        if failures and not self._warned:
            self._warned = True
            log.warning("kernel %r gives wrong answers: %s", self.kernel.name, failures[0])

    def _guard(self, tried: Iterable[Any]) -> None:
        try:
            guard(self.kernel, tried)
        except KernelFaultError as fault:
            self.condemn(fault.problem)
            raise

    def _covers(self, shape: Shape) -> bool:
        if isinstance(self.kernel, OpKernel):
            return shape in self._met or self.kernel.op == SHARING
        rows, cols = shape
        return any(cols == met[1] for met in self._met) and any(rows <= met[0] for met in self._met)
