"""What any layer needs to be right under a schedule of `torch.distributed.pipelining`.

A zero-bubble schedule splits a stage's backward. The *input pass* asks autograd for the gradient of
the stage's input, and notes the gradients at each node that takes a parameter. Later the *weight
pass* runs those nodes again, for the parameters' gradients.

That suits a plain linear, which runs its dgrad in one pass and its wgrad in the other. Any other
node would do all its work twice. Worse, torch runs the whole graph again if nodes share a
parameter's path, as under `coalesce_grad_reduce`, and torch 2.11 adds up the gradients of a node's
outputs, such as a norm's y and h. So all other parameters go through `in_input_pass`.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from tpnorm.torch_internals import (
    StageCall,
    assert_on_device,
    backward_retains_graph,
    devices_served,
    hidden_from_selective_checkpointing,
    running_stage,
)

PPGroup = ProcessGroup | DeviceMesh | None


class Stage(NamedTuple):
    """Which of a pipeline's stages a model is."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


def stages_in(module: nn.Module) -> list[Stage]:
    """Return the stages among `module` and its descendants."""
    found = (vars(inner).get("stage") for inner in module.modules())
    return [stage for stage in found if isinstance(stage, Stage)]


def pipeline_group(pp_group: PPGroup, stages: list[Stage]) -> ProcessGroup | None:
    """Return `pp_group` as a process group, or None if this rank's `stages` are the whole model."""
    if isinstance(pp_group, DeviceMesh) and pp_group.ndim == 1:
        pp_group = pp_group.get_group()
    if pp_group is not None and not isinstance(pp_group, dist.ProcessGroup):
        raise TypeError(
            f"pp_group must be a ProcessGroup or a 1-D DeviceMesh, got {type(pp_group).__name__}"
        )
    if pp_group is not None and pp_group.size() > 1:
        return pp_group
    check_whole_pipeline(stages)
    return None


def check_whole_pipeline(stages: list[Stage]) -> None:
    """Raise unless these are all stages of one pipeline, each once, or there are none."""
    if stages and sorted(stages) != [(index, stages[0].count) for index in range(stages[0].count)]:
        raise ValueError(
            f"this call needs each stage of the pipeline once, but has {list(map(tuple, stages))}: "
            "give it all of this rank's stages, and the pp_group that has the others"
        )


def sum_over_stages(value: Tensor, stages: list[Stage], pp_group: ProcessGroup) -> Tensor:
    """Return the sum of a float64 scalar over the group, which must have each stage once.

    The same all-reduce checks that, by the stages' number and the sum of their indices' squares.
    """
    count = stages[0].count if stages else 0
    device = value.device if value.device.type in devices_served(pp_group) else "cuda"
    terms = value.new_zeros(3, device=device)
    terms[0], terms[1], terms[2] = value, len(stages), sum(stage.index**2 for stage in stages)
    dist.all_reduce(terms, group=pp_group)
    is_whole = (terms[1] == count) & (terms[2] == sum(index**2 for index in range(count)))
    message = f"pp_group must have each of the {count} stages once: pass all of this rank's stages"
    if is_whole.is_cuda:
        assert_on_device(is_whole, message)
    elif not is_whole:
        raise ValueError(message)
    return terms[0].to(value.device)


class _InInputPass(torch.autograd.Function):
    """An alias of a parameter, which autograd takes for a function of the stage's input as well."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, stage_input: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, None]:
        return grad, None


def in_input_pass(parameter: Any) -> Any:
    """Return what to compute with so that a split backward finds this gradient in its input pass.

    The weight pass then only adds it to `parameter.grad`. Outside such a schedule, the result is
    the parameter itself. Callers on a layer's path first test `PIPELINING in sys.modules`.
    """
    if parameter is None or torch.compiler.is_compiling() or not parameter.requires_grad:
        return parameter
    if (call := _split_call()) is None:
        return parameter
    # A recomputation comes by here outside the schedule's forward, and makes no alias.
    with hidden_from_selective_checkpointing():
        return keep_for_weight_pass(_InInputPass.apply(parameter, _input_with_grad(call)))


def _split_call() -> StageCall | None:
    """Return the running call of a stage, if its backward will be split. The first's never is."""
    call = running_stage()
    if call is None or call.inputs is None or call.stage.is_first:
        return None
    return call if call.has_backward and call.splits_backward else None


def _input_with_grad(call: StageCall) -> Tensor:
    """Return an input that the input pass leads to. Without one, torch would find no parameter."""
    for received in call.inputs:
        if isinstance(received, Tensor) and received.requires_grad:
            return received
    raise ValueError(
        "a schedule that splits backward gives a stage no gradients unless its input requires one: "
        "if the stages before it are frozen, call requires_grad_() on their output, or use 1F1B"
    )


class _KeptNodes:
    """Owners of the nodes that a stage's weight passes have yet to run, in one step."""

    def __init__(self, call: StageCall) -> None:
        self.all_kwargs = call.all_kwargs
        self.owners: dict[object, Any] = {}


_kept: weakref.WeakKeyDictionary[Any, _KeptNodes] = weakref.WeakKeyDictionary()  # by stage


def keep_for_weight_pass(output: Tensor) -> Tensor:
    """Keep the autograd function's node that made `output` until its weight pass, and return that.

    After the input pass, torch holds only the node's `ctx`. In torch 2.11 that does not own it.
    """
    call = _split_call()
    if call is None or output.grad_fn is None:
        return output
    _input_with_grad(call)  # only for its refusal of a stage that has none
    kept = _kept.get(call.stage)
    if kept is None or kept.all_kwargs is not call.all_kwargs:
        kept = _kept[call.stage] = _KeptNodes(call)
    key, find_kept = object(), weakref.ref(kept)
    kept.owners[key] = output.view_as(output).grad_fn

    def release(*_gradients: Any) -> None:
        if not backward_retains_graph() and (found := find_kept()) is not None:
            found.owners.pop(key, None)

    output.grad_fn.register_hook(release)
    return output


def refuse_cut_sequences(x: Any, layer: Any) -> None:
    """Raise if a schedule has made its micro-batches of pieces of the sequences in `x`.

    `x` is the input of a `layer` that mixes tokens.
    """
    if layer.seq_dim or not isinstance(x, Tensor) or x.dim() < 2:
        return
    call = running_stage()
    if call is None or not call.stage.is_first:
        return
    ranks = layer._group.size * layer._sharding.cp.size  # they may have split the input since
    for piece in call.cut_along_first_dimension():
        is_sequence_first = (
            piece.dim() >= 2
            and piece.shape[1] == x.shape[1]
            and len(x) in (len(piece), -(-len(piece) // ranks))
        )
        # A square micro-batch of a decoder's `[b, s]` ids has that shape too.
        if is_sequence_first and not any("stage" in vars(m) for m in call.module.modules()):
            raise ValueError(
                "with seq_dim=0, the schedule cuts each sequence into micro-batches, whose tokens "
                "then cannot attend to each other: build the layers with seq_dim=1, or give the "
                "schedule args_chunk_spec=TensorChunkSpec.from_tuple((1,))"
            )
