"""Keeps a float32 residual stream in float32 under FSDP2's mixed precision.

FSDP2 casts a unit's tensor inputs to the parameters' dtype in a hook. A residual that is wider
than x goes past that hook inside an object that it does not open. Its gradient comes from the same
autograd node as that of x, so FSDP2 still learns when the unit's backward is over.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class _Hidden:
    def __init__(self, residual: Tensor) -> None:
        self.residual = residual


def revealed(residual: Any) -> Tensor | None:
    return residual.residual if isinstance(residual, _Hidden) else residual


class KeepsResidual(nn.Module):
    """For a module called as `(x, residual)`, whose forward reads `revealed(residual)`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, FSDPModule) and args:
            if len(args) > 1 and _is_wider(args[1], args[0]):
                args = (args[0], _Hidden(args[1]), *args[2:])
            elif _is_wider(kwargs.get("residual"), args[0]):
                kwargs["residual"] = _Hidden(kwargs["residual"])
        return super().__call__(*args, **kwargs)


def _is_wider(residual: Any, x: Any) -> bool:
    both = isinstance(residual, Tensor) and isinstance(x, Tensor)
    return both and residual.element_size() > x.element_size()
