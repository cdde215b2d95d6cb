"""Both paths give the same numbers, so a test of the kernels must also see that they ran."""

from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest import mock

OPS = ("norm", "gated", "rotary", "qk_norm", "cross_entropy")
KERNEL_MODULES = ("norm_forward", "norm_backward", "gated", "rotary", "qk_norm", "cross_entropy")


@contextmanager
def kernels_only():
    """A block in which the PyTorch path fails. Gives the names of the kernels that it launches."""
    from tpnorm.kernels.launch import launch

    launched = set()

    def noting_launch(config, *arguments):
        launched.add(config.kernel.fn.__name__.removesuffix("_kernel"))
        launch(config, *arguments)

    with ExitStack() as patches:
        for op in OPS:
            reference = import_module(f"tpnorm.ops.{op}.reference")
            for step in ("forward", "backward"):
                error = AssertionError(f"the {step} of {op} took the PyTorch path")
                patches.enter_context(mock.patch.object(reference, step, side_effect=error))
        for name in KERNEL_MODULES:
            patches.enter_context(mock.patch(f"tpnorm.kernels.{name}.launch", noting_launch))
        yield launched
