"""A tensor that has the whole shape, holds this rank's part, and gathers itself when it must.

It stands for a tensor that is the same on all ranks, and so does its gradient. An operation with a
rule in `rules.py` works on the parts. Any other gets the whole, which is kept from then on, so that
views and writes behave as they do on a plain tensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.parallel import comm
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.torch_internals import (
    as_function_output,
    call_without_subclass_rules,
    cast_operator,
    direct_apply,
    map_tensors,
    new_wrapper,
    unsafe_view,
)

aten = torch.ops.aten


class Split(NamedTuple):
    """How a whole of `shape` is cut along `dim` into consecutive parts of `sizes`.

    Tokens are cut as the rows of `[batch * sequence, features]`, so their collectives need no
    transposition. Their parts are filled up to one size with rows that get no gradient.
    """

    group: Group
    shape: tuple[int, ...]
    dim: int
    sizes: tuple[int, ...]
    of_tokens: bool = False

    def own_part(self, whole: Tensor) -> Tensor:
        """Return a copy of this rank's part, so that the whole can be freed."""
        rank = self.group.rank
        part = whole.reshape(self.shape).narrow(self.dim, sum(self.sizes[:rank]), self.sizes[rank])
        return self._filled(part) if self.of_tokens else torch.cat([part])

    def gather(self, local: Tensor) -> Tensor:
        """Return the whole as a new contiguous tensor."""
        most, dim = max(self.sizes), self.dim
        if local.shape[dim] < most or self.group.size == 1:
            local = self._filled(local)
        whole = comm.all_gather(local, self.group, dim).wait()
        if min(self.sizes) == most:
            return whole
        return torch.cat([whole.narrow(dim, r * most, n) for r, n in enumerate(self.sizes)], dim)

    def _filled(self, part: Tensor) -> Tensor:
        shape = list(part.shape)
        shape[self.dim] = max(self.sizes) - shape[self.dim]
        return torch.cat([part, part.new_zeros(shape)], self.dim)


def chunk_sizes(size: int, group: Group) -> tuple[int, ...]:
    return tuple([len(chunk_range(size, group.size, rank)) for rank in range(group.size)])


def token_split(shape: Sequence[int], group: Group) -> Split:
    """Return the split by tokens of a tensor whose last dimension holds the features."""
    tokens = math.prod(shape[:-1])
    return Split(group, (tokens, shape[-1]), 0, chunk_sizes(tokens, group), of_tokens=True)


@dataclass
class Contents:
    """The values of a `SplitTensor`, which its aliases share."""

    split: Split
    local: Any  # None once `whole` is there
    whole: Tensor | None = None
    recompute: Any = None  # how a norm's output follows from its input: see `fusions.py`
    is_weight: bool = False
    may_leave_model: bool = False  # the caller gets it as it is, and most likely never reads it


RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
# Below autograd, these give another name to the same values.
_ALIASES = {aten.detach.default, aten.alias.default, aten.view.default, unsafe_view}
# Autograd and autocast call these past the rules. Each part's result is a part of the whole's.
_ON_PARTS = {aten.add.Tensor, aten.mul.Tensor, aten.mul.Scalar, aten.clone.default}
_IN_PLACE = {aten.add_.Tensor, aten.mul_.Tensor}


class SplitTensor(Tensor):
    contents: Contents

    @staticmethod
    def __new__(cls, contents: Contents, shape: Sequence[int]) -> "SplitTensor":
        like = contents.local if contents.whole is None else contents.whole
        tensor = new_wrapper(cls, shape, like.dtype, like.device)
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(func)
        if rule is not None:
            result = call_without_subclass_rules(rule, (func, *args), kwargs)
            if result is not NotImplemented:
                return result
        return call_without_subclass_rules(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, x = kwargs or {}, args[0]
        if func in _ALIASES and (alias := _alias(x, *args[1:])) is not None:
            return alias
        if is_split(x) and (result := _on_parts(func, x, args[1:], kwargs)) is not None:
            return result
        is_written = isinstance(x, SplitTensor) and func.__name__.split(".")[0].endswith("_")
        if is_written and (x.contents.is_weight or torch.Tag.inplace_view in func.tags):
            raise RuntimeError(f"{func} cannot change a tensor that is split over tp_group")
        result = func(*map_tensors(_values, args), **map_tensors(_values, kwargs))
        return x if is_written else result

    # These read the memory past torch's dispatcher.

    def data_ptr(self) -> int:
        return _values(self).data_ptr()

    def tolist(self) -> Any:
        return _values(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _values(self).numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _values(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _values(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SplitTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def is_split(x: Any) -> bool:
    """Whether `x` is a `SplitTensor` that has not been gathered."""
    return type(x) is SplitTensor and x.contents.whole is None


def has_own_tokens(x: Any) -> bool:
    return is_split(x) and x.contents.split.of_tokens


def _values(x: Tensor) -> Tensor:
    """Return the whole values of any tensor, outside autograd."""
    if not isinstance(x, SplitTensor):
        return x
    contents = x.contents
    if contents.whole is None:
        contents.whole = contents.split.gather(contents.local)
        contents.local = contents.recompute = None
    return contents.whole.view(x.shape)


def _alias(x: SplitTensor, shape: Sequence[int] | None = None) -> SplitTensor | None:
    if shape is None:
        return SplitTensor(x.contents, x.shape)
    shape = torch.empty(x.shape, device="meta").view(shape).shape
    keeps_features = len(shape) >= 2 and shape[-1] == x.shape[-1]
    return SplitTensor(x.contents, shape) if keeps_features and is_split(x) else None


def _on_parts(func: Any, x: SplitTensor, others: Sequence[Any], kwargs: Any) -> Tensor | None:
    """Run an operator on this rank's parts, or return None if that would not be the same."""
    contents = x.contents
    is_cast = func is cast_operator and kwargs.get("device") in (None, x.device)
    if not (is_cast or func in _ON_PARTS or (func in _IN_PLACE and not contents.is_weight)):
        return None
    operands = []
    for other in others:
        if is_split(other) and other.contents.split == contents.split and other.shape == x.shape:
            other = other.contents.local
        elif type(other) is SplitTensor or getattr(other, "shape", ()) not in ((), (1,)):
            return None
        operands.append(other)
    if func not in _IN_PLACE:
        return SplitTensor(
            Contents(contents.split, func(contents.local, *operands, **kwargs)), x.shape
        )
    # On a copy, since backward may have saved the part.
    contents.local, contents.recompute = func(contents.local.clone(), *operands, **kwargs), None
    return x


def _own_part(x: Any, split: Split) -> Tensor:
    if is_split(x) and x.contents.split == split:
        return x.contents.local.detach()
    return split.own_part(_values(x))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, split: Split, shape: Sequence[int]) -> Tensor:
        ctx.split = split
        return SplitTensor(Contents(split, local.detach()), shape)

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        return _own_part(dout, ctx.split), None, None


class _OwnPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, split: Split) -> Tensor:
        ctx.split, ctx.shape, ctx.was_split = split, x.shape, is_split(x)
        return _own_part(x, split)

    @staticmethod
    def backward(ctx: Any, dlocal: Any) -> tuple[Tensor | None, ...]:
        if ctx.was_split:
            return SplitTensor(Contents(ctx.split, dlocal), ctx.shape), None
        return ctx.split.gather(dlocal).view(ctx.shape), None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Tensor:
        contents = x.contents  # it stays split for those who still have it
        whole = contents.split.gather(contents.local) if is_split(x) else _values(x).clone()
        return as_function_output(whole.view(x.shape))

    @staticmethod
    def backward(ctx: Any, dout: Any) -> Tensor:
        return dout


_join, _own, _whole = direct_apply(_Join), direct_apply(_OwnPart), direct_apply(_Whole)


def joined(local: Tensor, split: Split, shape: Sequence[int]) -> SplitTensor:
    """Return the tensor of `shape` of which `local` is this rank's part, differentiably."""
    return _join(local, split, shape)


def own_part(x: Tensor, split: Split) -> Tensor:
    """Return this rank's part of a `SplitTensor` or of a whole tensor, differentiably."""
    return _own(x, split)


def whole(x: Tensor) -> Tensor:
    """Return any tensor as a plain one, differentiably."""
    return _whole(x) if isinstance(x, SplitTensor) else x


def own_tokens(x: Tensor, group: Group) -> Tensor:
    """Return this rank's rows of `x` as `[tokens, features]`, differentiably."""
    return _own(x, token_split(x.shape, group))


def from_own_tokens(local: Tensor, leading: Sequence[int], group: Group) -> SplitTensor:
    """Undo `own_tokens`. `leading` is the whole shape without the features."""
    shape = (*leading, local.shape[-1])
    return _join(local, token_split(shape, group), shape)
