"""Keeps a float32 residual stream in float32 under FSDP2's mixed precision.

FSDP2 casts a unit's tensor inputs to the parameters' dtype in a hook. A residual that is wider
than x stays out of the arguments until that hook has run. Its gradient comes from the same autograd
node as that of x, so FSDP2 still learns when the unit's backward is over.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def call_keeping_residual(unit: nn.Module, call: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """`call(x, residual, ...)`, which runs `unit` with its hooks."""
    if not isinstance(unit, FSDPModule) or not args:
        return call(*args, **kw)
    x, residual = args[0], args[1] if len(args) > 1 else kw.get("residual")
    if not (
        isinstance(x, Tensor) and isinstance(residual, Tensor) and residual.itemsize > x.itemsize
    ):
        return call(*args, **kw)
    kw.pop("residual", None)
    with unit.register_forward_pre_hook(lambda _, cast: (cast[0], residual, *cast[2:])):
        return call(x, None, *args[2:], **kw)


class KeepsResidual(nn.Module):
    """For a module that is called as `(x, residual)`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, FSDPModule):
            return call_keeping_residual(self, super().__call__, *args, **kwargs)
        return super().__call__(*args, **kwargs)
