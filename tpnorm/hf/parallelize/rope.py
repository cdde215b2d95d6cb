"""transformers' `apply_rotary_pos_emb` in three passes over the heads, where it takes five.

An attention module finds that function among its file's globals. So the module gets a copy of its
own `forward` with other globals, and every other model keeps transformers' function.
"""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.hf.parallelize.formulas import ROPE
from tpnorm.ops.backend import quick_apply


def _rotated(x: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int) -> Tensor:
    first, second = x.chunk(2, -1)
    out = x * cos
    new_first, new_second = out.chunk(2, -1)
    new_first.addcmul_(second, into_first, value=-sign)
    new_second.addcmul_(first, into_second, value=sign)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _rotated(x, cos, first, second, sign=1)

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _rotated(dout, cos, second, first, sign=-1), None, None


_rotate = quick_apply(_Rotate)


def _apply_rope(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs:
        return original(*args, **kwargs)
    q, k, cos, sin = args
    if cos.requires_grad or sin.requires_grad or not cos.shape[-1] == q.shape[-1] == k.shape[-1]:
        return original(*args)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _rotate(q, cos, sin), _rotate(k, cos, sin)


def forward_with_fused_rope(module: nn.Module) -> Callable[..., Any]:
    """Return the forward of a module for which `formulas.has_plain_rope` holds."""
    own: Any = type(module).forward
    names = own.__globals__ | {ROPE: partial(_apply_rope, own.__globals__[ROPE])}
    forward = types.FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return types.MethodType(forward, module)
