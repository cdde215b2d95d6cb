"""Runs a block whose sublayer works token by token on one tile of tokens at a time.

An MLP's gate and up are several times the size of the residual stream. Here each tile has a
checkpoint of its own, so they exist for one tile at a time, in forward and in backward. The block's
norm runs whole, and a tile recomputes its input from its part of h.

That costs no matmul beyond the layer's own checkpoint. Recomputing the layer stops at the last
tensor that it saved, which is before the tiles. And recomputing a tile needs only the input of the
row-parallel linear, so it skips that matmul and its reduce.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tpnorm.checkpointing.keep import keep
from tpnorm.checkpointing.override import in_present_mode, overridden
from tpnorm.fused.activation import Activation, Gate
from tpnorm.fused.linear import LinearCall
from tpnorm.fused.matmul import MainGradMatmul, Matmul, add_matmul_, token_rows
from tpnorm.fused.wire import Wire
from tpnorm.kernels.spec import NormInputs
from tpnorm.layers.base import is_plain
from tpnorm.layers.block import PostNorm, PreNorm
from tpnorm.layers.linear import ColumnParallelLinear, RowParallelLinear
from tpnorm.layers.norm import AddNorm
from tpnorm.layers.sublayer import Sublayer
from tpnorm.ops.backend import compute_dtype
from tpnorm.parallel.agreement import assert_ranks_agree
from tpnorm.parallel.coalescing import shared_sum
from tpnorm.parallel.layout import sharding_of
from tpnorm.parallel.parameters import Description, as_gradient
from tpnorm.torch_internals import (
    call_is_observed,
    parameter_slots,
    running_backward,
    saved_tensor_hook,
)

# A tile's widest activation has about this many elements, unless that leaves it too few tokens to
# keep the matmuls at full speed. A wgrad needs more, to hide the traffic of its float32 sum.
TILE_ELEMENTS = 2**27
LEAST_TOKENS, LEAST_TOKENS_FOR_WGRAD = 4096, 8192


def tile_tokens(widest: int, trains: bool) -> int:
    """Return the fewest tokens of a tile, over all ranks, for activations of `widest` features."""
    return max(TILE_ELEMENTS // widest, LEAST_TOKENS_FOR_WGRAD if trains else LEAST_TOKENS)


def _count_tiles(block: PreNorm, x: Tensor) -> int:
    """Return how many tiles this rank's tokens `x` make. It is the same on every rank."""
    sublayer: Any = block.sublayer
    if not isinstance(sublayer, Sublayer) or sublayer.mixes_tokens or x.dim() < block.seq_dim + 2:
        return 1
    if sublayer.token_keywords:  # as a mixture of experts, whose router must see all tokens
        return 1
    ranks, width = block._group.size, max(x.shape[-1], 1)
    linears = [m for m in sublayer.modules() if isinstance(m, ColumnParallelLinear)]
    widest = max([width, *(linear.out_features // ranks for linear in linears)])
    trains = any(parameter_slots(m).get("weight", x).requires_grad for m in linears)
    tokens = x.numel() // width * (ranks if block.sequence_parallel else 1)
    return max(1, min(tokens // tile_tokens(widest, trains), x.shape[block.seq_dim]))


def _can_tile(block: Any) -> bool:
    """Tell whether no other code sees the sublayer's tensors, and its weights are stored."""
    if getattr(block.forward, "__func__", None) not in (PreNorm.forward, PostNorm.forward):
        return False
    if isinstance(block, PostNorm) and call_is_observed(block.post_norm):
        return False
    column, row = block.sublayer.linears()
    return (
        is_plain(block.sublayer, Sublayer)
        and is_plain(column, ColumnParallelLinear)
        and is_plain(row, RowParallelLinear)
        # A computed weight may be random, and each tile would draw another.
        and all("weight" in parameter_slots(linear) for linear in (column, row))
    )


def blocks_to_tile(layer: nn.Module, x: Tensor) -> list[PreNorm]:
    """Return the layer's token-wise blocks, if `x` has enough tokens. All ranks must agree."""
    found = []
    for block in layer.modules():
        if not isinstance(block, PreNorm) or _count_tiles(block, x) == 1:
            continue
        can_tile = _can_tile(block)
        message = "only some ranks can tile a sublayer: put any hook or wrapper on all of them"
        assert_ranks_agree(can_tile, x, block._group, message)
        if can_tile:
            found.append(block)
        else:
            _warn("has a hook, a wrapper, a computed weight or another forward")
    return found


@contextmanager
def in_tiles(blocks: list[PreNorm]) -> Iterator[None]:
    """Within this context, the blocks run in tiles. Entering it takes no collective."""
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(overridden(block, "forward", _TiledForward(block)))
        yield


def _warn(reason: str) -> None:
    start = "tpnorm runs a sublayer on all tokens at once, and not in tiles, because"
    warnings.warn(f"{start} its block, or a part of it, {reason}", stacklevel=1)


class _TiledForward:
    """The `forward` of a `PreNorm` or a `PostNorm`, with all after its first norm in tiles."""

    why_not_interleaved = "checkpoint_layers runs a sublayer in tiles, for its many tokens"

    def __init__(self, block: PreNorm) -> None:
        self.block, self.saved_tensor_hook = block, saved_tensor_hook()

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        block = self.block
        if saved_tensor_hook() is not self.saved_tensor_hook:
            # That checkpoint will run the block again outside `in_tiles`, and must save the same.
            _warn("is inside another checkpoint")
            return type(block).forward(block, x, residual, **options)
        # Other keywords describe the sequences, which a token-wise sublayer ignores.
        of_norm = {name: options[name] for name in NormInputs._fields if name in options}
        scope = shared_sum(block)  # so that each replicated weight has one all-reduce for all tiles
        try:
            scope.open()
            if is_plain(block.add_norm, AddNorm):
                y, h = block.add_norm.for_linear(NormInputs(x, residual, **of_norm), linear=None)
            else:
                normed, h = block.add_norm(x, residual, **of_norm)
                y = Activation(normed)
            count = _count_tiles(block, x)
            sums = _WgradSum(count), _WgradSum(count)
            tiles = [_Tile(block, part, sums) for part in _split(y, count, block.seq_dim)]
            in_float32, outputs = _SmallParameters(block), []
            for tile in tiles:
                with in_float32.swapped_in():
                    outputs.append(tile.forward())
            return scope.finish(torch.cat(outputs, block.seq_dim)), h
        finally:
            scope.close()


class _SmallParameters:
    """Makes autograd add up in float32 the gradients that are no wgrads, such as a bias's.

    Each tile computes with its own 16-bit copy of one float32 copy of such a parameter.
    """

    def __init__(self, block: Any) -> None:
        self._found: list[tuple[Any, str, Tensor, Tensor]] = []
        parts = [block.sublayer, *([block.post_norm] if isinstance(block, PostNorm) else [])]
        linears = block.sublayer.linears()
        for module in [module for part in parts for module in part.modules()]:
            sharding, slots = sharding_of(module), parameter_slots(module)
            if not torch.is_grad_enabled() or (sharding is not None and sharding.adopted):
                continue
            for name, parameter in slots.items():
                if parameter is None or not parameter.requires_grad or parameter.itemsize >= 4:
                    continue
                has_stand_in = sharding is not None and name in sharding.offers  # in float32
                if not has_stand_in and not (name == "weight" and module in linears):
                    self._found.append((slots, name, parameter, parameter.float()))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        try:
            for slots, name, parameter, wide in self._found:
                slots[name] = wide.to(parameter.dtype)
            yield
        finally:
            for slots, name, parameter, _ in self._found:
                slots[name] = parameter


def _split(y: Activation, count: int, dim: int) -> list[Activation]:
    """Cut a norm's output and h into `count` parts. Without sources, y is its own source."""
    # Sources get no gradient, and with one, backward would join a tensor of zeros for it.
    whole, *vectors = [None if s is None else s.detach() for s in y.sources or (y.tensor,)]
    assert whole is not None
    sizes = [part.shape[dim] for part in whole.tensor_split(count, dim)]
    pairs = zip(y.tensor.split(sizes, dim), whole.split(sizes, dim), strict=True)
    return [Activation(part, y.recompute, (source, *vectors)) for part, source in pairs]


class _Tile:
    """One tile on its way through the sublayer. Make all of a block's before the first runs."""

    def __init__(self, block: Any, y: Activation, sums: tuple["_WgradSum", "_WgradSum"]) -> None:
        self.block, self.sums = block, sums
        self.y: Activation | None = y
        self.recompute, self.needs_grad = y.recompute, y.tensor.requires_grad
        self.sources = keep(*y.sources)  # the layer's checkpoint drops and recomputes them

    def forward(self) -> Tensor:
        assert self.y is not None
        if not torch.is_grad_enabled():
            return self._run()
        on_device = self.y.tensor.new_empty(0)  # it tells the checkpoint whose generator to restore
        # These hooks keep that argument from the layer's checkpoint, which could then not stop yet.
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            run = in_present_mode(self.block, self._run)
            out: Tensor = checkpoint(run, on_device, use_reentrant=False)
        return out

    def _input_again(self) -> Activation:
        sources = self.sources()
        with torch.no_grad():
            y = sources[0] if self.recompute is None else self.recompute.run(*sources)
        return Activation(y.detach().requires_grad_(self.needs_grad), self.recompute, sources)

    def _run(self, _on_device: Tensor | None = None) -> Tensor:
        is_recomputing, sublayer = self.y is None, self.block.sublayer
        y, self.y = self._input_again() if self.y is None else self.y, None
        if y.recompute is None:
            y = Activation(y.tensor)
        post_norm = self.block.post_norm if isinstance(self.block, PostNorm) else None

        inner = sublayer.inner(sublayer.run_column(y._replace(around=self.sums[0].around)), None)
        inner = inner if isinstance(inner, Activation) else Activation(inner)
        around = _only_saving if is_recomputing and post_norm is None else self.sums[1].around
        out: Tensor = sublayer.linears()[1](inner._replace(around=around))
        return out if post_norm is None else post_norm(out)


class _NoMatmul(Wire):
    def forward_then_reduce(self, x: Any, matmul: Matmul, weight: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


class _NoGate(Gate):
    def run(self, *sources: Any) -> Any:
        return None


def _only_saving(
    function: Callable[..., Any], x: Tensor, weight: Tensor, _: Any, call: LinearCall, *sources: Any
) -> Any:
    """As `Activation.around`, make a row-parallel linear save its tensors and compute no output."""
    call = call._replace(wire=_NoMatmul(), gate=call.gate and _NoGate(*call.gate))
    return function(x, weight, None, call, *sources)


class _WgradSum:
    """The float32 sum of one linear's wgrads over the tiles, which autograd gets at the last.

    Backward runs all tiles or none, since their outputs are joined.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._backward: int | None = None  # the pass to which the sum belongs
        self._done = 0
        self._total: Any = None

    def around(
        self,
        function: Callable[..., Any],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: LinearCall,
        *sources: Any,
    ) -> Any:
        call = call._replace(matmul=_TileMatmul(call.matmul, self))  # type: ignore[arg-type]
        return function(x, weight, bias, call, *sources)

    def add(self, step: Callable[[Any], Any]) -> tuple[Any, bool]:
        """Set the sum to `step(the sum so far, or None)`. Return it, and whether it is complete."""
        if self._backward != running_backward():  # an earlier pass may have been interrupted
            self._backward, self._done, self._total = running_backward(), 0, None
        total = step(self._total)
        self._done = (self._done + 1) % self._count
        self._total = total if self._done else None
        return total, not self._done


class _TileMatmul:
    """Wraps the `Matmul` of one tile's call, and adds its wgrad to those of the other tiles."""

    def __init__(self, matmul: Matmul, wgrad_sum: _WgradSum) -> None:
        self._matmul, self._sum = matmul, wgrad_sum

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matmul, name)

    def wgrad(self, dout: Any, x: Any, weight: Description) -> Tensor | None:
        matmul = self._matmul
        if isinstance(getattr(matmul, "plain", matmul), MainGradMatmul):  # which is such a sum
            dummy, is_last = self._sum.add(lambda _: matmul.wgrad(dout, x, weight))
            return dummy if is_last else None
        if type(matmul) is not Matmul:
            wide = compute_dtype(weight.dtype)
            part: Any = matmul.wgrad(dout, x, Description(weight.shape, wide))
            part = part.to(wide)
            total, is_last = self._sum.add(lambda sum_: part if sum_ is None else sum_.add_(part))
            return as_gradient(total, weight) if is_last else None

        def accumulate(total: Tensor | None) -> Tensor:
            beta = 0 if total is None else 1
            if total is None:
                total = x.new_empty((dout.shape[-1], x.shape[-1]), dtype=compute_dtype(x.dtype))
            add_matmul_(total, token_rows(dout).t(), token_rows(x), beta)
            return total

        total, is_last = self._sum.add(accumulate)
        return matmul.deliver(total, weight) if is_last else None
