"""`checkpoint_layers`, and the forward that it gives each layer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from tpnorm.checkpointing import residual as one_tensor
from tpnorm.checkpointing.offload import Offloader
from tpnorm.checkpointing.override import in_present_mode, overridden
from tpnorm.checkpointing.tiles import blocks_to_tile, in_tiles
from tpnorm.checkpointing.watched import Watch
from tpnorm.interleave.stacks import Interleaved, InterleavedLayer
from tpnorm.layers.block import PostNorm, PreNorm
from tpnorm.models.decoder import Decoder
from tpnorm.models.layer import DecoderLayer
from tpnorm.ops.checks import check_flags
from tpnorm.torch_internals import has_compiled_forward

# These give `x` and `residual` to their first block, and to nothing else.
_OWN_LAYERS = (DecoderLayer, InterleavedLayer, Interleaved, PreNorm, PostNorm)
# `run(use)` prepares a layer, as for tiles, and returns `use(the layer's forward)`.
_Runner = Callable[[Callable[..., Any]], Any]
# Inside a checkpoint that torch.compile has traced, a GPU draws from another generator.
_NOT_TRACEABLE = (
    "with offload=True or dropout, checkpoint_layers cannot be traced by torch.compile: compile "
    "each layer's forward first, as with tpnorm.compile_forward, and then call checkpoint_layers"
)


def checkpoint_layers(model: nn.Module | Sequence[nn.Module], *, offload: bool = False) -> None:
    """Make each layer save one tensor, and recompute the rest in backward.

    A layer with many tokens also runs its MLP on a tile of them at a time. A second call only
    changes `offload`.

    Args:
        model: a `Llama`, a parallelized model, or a list of your blocks. It is changed in place.
        offload: that tensor waits in pinned host memory. On a CPU this changes nothing.
    """
    check_flags(offload=offload)
    layers = _layers_of(model)
    offloader = Offloader(len(layers))
    for layer in layers:
        forward = layer.forward
        if isinstance(forward, partial) and forward.func is _Checkpoint.call:
            forward.args[0].offloads = offload
        else:  # a partial, so that other code can find the forward inside it
            layer.forward = partial(
                _Checkpoint.call, _Checkpoint(layer, offloader, offload), forward
            )
            vars(layer.forward)["is_checkpointed"] = True  # for `compile_forward`


def _layers_of(model: Any) -> list[nn.Module]:
    if isinstance(model, Decoder):
        return list(model.layers)
    if isinstance(model, Interleaved):
        return [model]
    parts = model.modules() if isinstance(model, nn.Module) else ()
    if parallelized := [part for part in parts if "_for_checkpoint" in vars(part)]:
        return parallelized
    is_list = isinstance(model, list | tuple | nn.ModuleList | nn.Sequential)
    if not is_list or not all(isinstance(layer, nn.Module) for layer in model):
        raise TypeError(
            f"model must be a tpnorm.Llama or a list of modules, got {type(model).__name__}. Pass "
            "the Llama itself, not a wrapper around it, or the list of your model's blocks. For a "
            "transformers model, call tpnorm.parallelize first"
        )
    return list(model)


@torch.compiler.disable(reason=_NOT_TRACEABLE)  # or the compiler would swallow the error
def _refuse_compiling() -> None:
    raise RuntimeError(_NOT_TRACEABLE)


class _Checkpoint:
    """Runs one layer's `forward` under a checkpoint."""

    def __init__(self, layer: nn.Module, offloader: Offloader, offloads: bool) -> None:
        self.layer, self.offloader, self.offloads = layer, offloader, offloads
        self.is_compiled = has_compiled_forward(layer)
        is_unchanged = "forward" not in vars(layer) or hasattr(layer.forward, "is_class_forward")
        self.is_own = is_unchanged and any(type(layer).forward is k.forward for k in _OWN_LAYERS)
        self.needs_both = False  # a user's layer was seen to read x or the residual elsewhere

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "_for_checkpoint" in vars(self.layer):  # a layer of a parallelized model
            forward, args = vars(self.layer)["_for_checkpoint"](forward, args)
        x = args[0] if args else None
        run = self._runner(forward, x)
        if not torch.is_grad_enabled():
            return run(lambda forward: forward(*args, **kwargs))
        if torch.compiler.is_compiling() and one_tensor.has_dropout(self.layer):
            _refuse_compiling()
        with self._offloading(x):
            residual: Any = args[1] if len(args) > 1 else kwargs.get("residual")
            block = self._first_block(args[0]) if one_tensor.can_add(x, residual, kwargs) else None
            if block is None:
                return _from_arguments(run, args, kwargs)
            if self.is_own:
                return _from_sum(run, block, args, kwargs, watch=None)
            on_cpu, on_devices = torch.get_rng_state(), get_device_states(x)
            watch = Watch(block, args[0], residual)
            result = _from_sum(run, block, args, kwargs, watch)
            self.needs_both = watch.needs_both
            if not watch.must_start_again:
                watch.end_forward()
                return result
            torch.set_rng_state(on_cpu)
            set_device_states(*on_devices, device_type=args[0].device.type)
            return _from_arguments(run, args, kwargs)

    def _offloading(self, x: Any) -> Any:
        if not self.offloads or not (isinstance(x, Tensor) and x.is_cuda and x.numel()):
            return nullcontext()
        if torch.compiler.is_compiling():
            _refuse_compiling()
        return self.offloader.saving(like=x)

    def _first_block(self, x: Tensor) -> Any:
        """Return the block that can take the sum of x and the residual in their place, or None."""
        layer, is_eager = self.layer, not (self.is_compiled or torch.compiler.is_compiling())
        can_watch = is_eager and not self.needs_both
        block = one_tensor.first_block(layer) if self.is_own or can_watch else None
        if (
            block is not None
            and self.is_own
            and block is not layer
            and block is not layer.attention
        ):
            block = None  # a user has wrapped or replaced the decoder layer's attention block
        if block is not None and self.is_compiled and one_tensor.drops(one_tensor.norm_of(block)):
            block = None  # only the compiled code itself can draw the mask that it would
        if is_eager:
            one_tensor.compare_ranks(layer, x, adds=block is not None)
        return block

    def _runner(self, forward: Callable[..., Any], x: Any) -> _Runner:
        """Return what prepares the layer, alike in forward and in the recomputation."""
        if torch.compiler.is_compiling():
            return lambda use: use(forward)
        if self.is_compiled or type(x) is not Tensor:
            return in_present_mode(self.layer, lambda use: use(forward))
        # The layer may be a block itself, whose `forward` the tiles then replace.
        with overridden(self.layer, "forward", forward):
            blocks = blocks_to_tile(self.layer, x)

        def run_in_tiles(use: Callable[..., Any]) -> Any:
            with overridden(self.layer, "forward", forward), in_tiles(blocks):
                return use(self.layer.forward)

        return in_present_mode(self.layer, run_in_tiles)


def _from_arguments(run: _Runner, args: Any, kwargs: dict[str, Any]) -> Any:
    """Checkpoint the layer with all its arguments as inputs.

    They all go by position, since only there does `checkpoint` save a tensor and find its device,
    whose generator it must restore.
    """
    count, names = len(args), list(kwargs)

    def call(*values: Any) -> Any:
        keywords = {name: values[count + index] for index, name in enumerate(names)}
        return run(lambda forward: forward(*values[:count], **keywords))

    return checkpoint(call, *args, *kwargs.values(), use_reentrant=False)


def _from_sum(run: _Runner, block: Any, args: Any, kwargs: Any, watch: Watch | None) -> Any:
    """Add x to the residual, and checkpoint the layer with that sum as its input."""
    x, by_keyword, kwargs = args[0], len(args) == 1, dict(kwargs)
    residual = kwargs.pop("residual") if by_keyword else args[1]
    norm, x_dtype = one_tensor.norm_of(block), x.dtype
    is_dropped = one_tensor.drops(norm)

    def from_sum(h: Tensor, others: tuple[Any, ...], forward: Callable[..., Any]) -> Any:
        def call(x: Tensor, residual: Tensor | None) -> Any:
            if by_keyword:
                return forward(x, residual=residual, **kwargs)
            return forward(x, residual, *others, **kwargs)

        if watch is not None:
            return watch.run(call, h)
        # The norm must not drop h out again.
        with overridden(norm, "dropout_p", 0.0) if is_dropped else nullcontext():
            return call(*one_tensor.as_arguments(h, x_dtype))

    def run_from_sum(h: Tensor, *others: Any) -> Any:
        return run(lambda forward: from_sum(h, others, forward))

    h = one_tensor.add(norm, x, residual)
    return checkpoint(run_from_sum, h, *args[2:], use_reentrant=False)
