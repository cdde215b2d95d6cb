"""The schedules of `torch.distributed.pipelining`.

A schedule tells a stage's module nothing: neither how it has cut the batch, nor that it will run
backward in two passes. Only the stack shows that, and only during forward.
"""

import inspect
import re
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# tpnorm never imports it. So `PIPELINING in sys.modules` is a quick way to rule a schedule out.
PIPELINING = "torch.distributed.pipelining"

_SHAPE_INFERENCE = ("_forward_metadata_inference", "_shape_inference")  # the latter in torch 2.11
_FRAMES = {"forward_one_chunk", "_maybe_compute_loss", "_step_microbatches", *_SHAPE_INFERENCE}
_splits_backward: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class StageCall(NamedTuple):
    """A schedule's call of one stage's module, or of the loss function after it.

    Attributes:
        schedule, stage: torch's objects.
        inputs: what the stage has got for this micro-batch. None while torch infers the shapes,
            in a call whose results it drops and whose received tensors are uninitialised.
        all_args, all_kwargs: the arguments of each micro-batch. They are new lists in each step.
    """

    schedule: Any
    stage: Any
    inputs: Any
    all_args: list[tuple[Any, ...]]
    all_kwargs: list[dict[str, Any]]

    @property
    def module(self) -> nn.Module:
        return self.stage.submod

    @property
    def has_backward(self) -> bool:
        """Whether a backward will follow, as it does not in the schedule's `eval`."""
        return self.schedule._has_backward

    @property
    def averages_gradients(self) -> bool:
        """Whether the schedule will divide the gradients by the count of micro-batches."""
        return self.has_backward and self.schedule.scale_grads

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule has passes for the input's gradient alone, as for zero bubbles."""
        schedule = self.schedule
        if schedule not in _splits_backward:  # an action prints as stage, kind and micro-batch
            actions = str(getattr(schedule, "pipeline_order", None))
            _splits_backward[schedule] = re.search(r"\dI\d", actions) is not None
        return _splits_backward[schedule]

    def cut_along_first_dimension(self) -> list[Tensor]:
        """Return the first micro-batch of each positional tensor that the schedule has so cut."""
        args, specs = self.all_args[0], self.schedule._args_chunk_spec
        dims = [0] * len(args) if specs is None else [getattr(s, "split_dim", None) for s in specs]
        cut = [arg for arg, dim in zip(args, dims, strict=False) if dim == 0]
        return [arg for arg in cut if isinstance(arg, Tensor) and len(self.all_args) > 1]


def _kept_inputs(stage: Any, micro_batch: int) -> list[Tensor]:
    """Return the inputs that a stage keeps for a micro-batch's backward."""
    if hasattr(stage, "fwd_cache"):  # torch 2.16 has no such attribute
        _outputs, inputs = stage.fwd_cache[micro_batch]
        return inputs
    return stage._forward_chunk_states[micro_batch].input_values


def running_stage() -> StageCall | None:
    """Return the schedule's call that this code runs in, if there is one."""
    frame = inspect.currentframe() if PIPELINING in sys.modules else None
    stage = inputs = None
    while frame is not None:
        function = frame.f_code.co_name
        if function in _FRAMES and frame.f_globals["__name__"].startswith(PIPELINING):
            names = frame.f_locals
            if function == "forward_one_chunk":
                stage, inputs = names["self"], names["composite_args"]
            elif function == "_maybe_compute_loss":
                stage = names["stage"]
                inputs = _kept_inputs(stage, names["mb_index"])
            elif function in _SHAPE_INFERENCE:
                stage = names["self"]
            elif stage is not None:
                return StageCall(names["self"], stage, inputs, names["arg_mbs"], names["kwarg_mbs"])
        frame = frame.f_back
    return None


def backward_wants(node: Any, position: int) -> bool:
    """Whether the running backward pass has a use for the gradient of one of a node's tensors."""
    earlier, _ = node.next_functions[position]
    try:
        return earlier is not None and torch._C._will_engine_execute_node(earlier)
    except RuntimeError:  # torch refuses to answer for a leaf that `autograd.grad` was asked for
        return True


def backward_retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph`, as an input pass does."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
