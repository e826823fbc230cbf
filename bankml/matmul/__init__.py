"""Matmul kernels bound to weights: choosing one, checking its inputs, and running it."""

from bankml import hooks
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel


def _kernel_html(kernel: Kernel | OpKernel) -> str:
    return str(hooks.kernel_html(kernel))


# The kernels' package never imports bankml, so their rich display is attached from this side.
Kernel._repr_html_ = OpKernel._repr_html_ = _kernel_html  # type: ignore[attr-defined]
