"""The hooks with which a stage under a torch schedule gives the results of one process.

They see all micro-batches of the step. So they can count the loss's targets over the whole batch,
draw the dropout masks that the whole model would, and refuse what torch would get wrong in silence.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.models.batch import check_ids
from tpnorm.models.stage import NEEDS_WHOLE_BATCH, layer_numbers, name_received_tensor
from tpnorm.ops.dropout import draw_seed
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.torch_internals import StageCall, compiled_part, has_compiled_forward, running_stage

_DROPOUTS_IN_LAYER = 2


class _Step:
    """What this rank's stages keep from one micro-batch of a step to the next."""

    def __init__(self, call: StageCall, generator: torch.Generator) -> None:
        self.all_kwargs = call.all_kwargs
        self.checked_stages: set[int] = set()
        self.targets: Tensor | None = None  # their count in the whole batch
        # Stages on one rank take turns, so each has its own place in the stream of dropout seeds.
        self.first_state = generator.get_state()
        self.states: dict[int, Tensor] = {}


_steps: weakref.WeakKeyDictionary[Any, _Step] = weakref.WeakKeyDictionary()  # by schedule
_shapes: weakref.WeakKeyDictionary[Any, torch.Size] = weakref.WeakKeyDictionary()  # by stage


def _generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


def _check_micro_batches(call: StageCall, ids: Tensor) -> None:
    """Refuse micro-batches that do not fit torch's buffers, or that it has cut wrongly."""
    if any(kwargs.get("cu_seq_lens_q") is not None for kwargs in call.all_kwargs):
        raise ValueError(
            "a schedule cuts cu_seq_lens_q as if it had rows: mark the documents with position_ids"
        )
    rows = [len(kwargs.get("input_ids", ids)) for kwargs in call.all_kwargs]
    if len(set(rows)) > 1:
        raise ValueError(f"{sum(rows)} rows do not divide into {len(rows)} equal micro-batches")
    if call.inputs is None:
        _shapes[call.stage] = ids.shape
    if (shape := _shapes.setdefault(call.stage, ids.shape)) != ids.shape:
        raise ValueError(
            f"this PipelineStage has buffers for micro-batches of {tuple(shape)} ids, got "
            f"{tuple(ids.shape)}: pad every batch to one shape, or build the pipeline again"
        )


def _prepare_for_split_backward(call: StageCall) -> None:
    """Make sure that the weight pass finds all parameters, and that their gradients are reduced."""
    modules = list(call.module.modules())
    units = [module for module in modules if isinstance(module, FSDPModule)]
    if isinstance(call.module, DistributedDataParallel) or (units and units[0] is not call.module):
        raise ValueError(
            "a schedule that splits backward reduces gradients only if the stage's module is an "
            "FSDP2 unit: call fully_shard on the stage too, and do not use DDP"
        )
    if any(compiled_part(module) is not None or has_compiled_forward(module) for module in modules):
        raise ValueError(
            "compiled code cannot split its backward: use a 1F1B schedule, or do not compile"
        )
    for unit in units:  # torch looks for the parameters after forward, and skips sharded ones
        unit.set_reshard_after_forward(False, recurse=False)


def _count_targets(micro_batches: Iterable[dict[str, Any]]) -> Tensor:
    """Return how many labels count in the loss: not a row's or a document's first, nor -100."""
    counts = []
    for kwargs in micro_batches:
        labels = kwargs["labels"]
        counted = labels != IGNORE_INDEX
        if kwargs.get("position_ids") is not None:
            mask, positions = kwargs.get("attention_mask"), kwargs["position_ids"]
            layout = TokenLayout(*labels.shape, attention_mask=mask, position_ids=positions)
            starts = layout.document_starts()
            counted = counted if starts is None else counted & ~starts
        counts.append(counted[:, 1:].sum())
    return torch.stack(counts).sum()


def _has_loss(model: Any, kwargs: dict[str, Any]) -> bool:
    has_labels = kwargs.get("labels") is not None
    return model.stage.is_last and has_labels and kwargs.get("read_out") is None


def _drops(model: Any) -> bool:
    return model.training and model._built_from.residual_dropout > 0


def _skip_dropout(layers: int, ids: Tensor) -> None:
    for _ in range(layers * _DROPOUTS_IN_LAYER):
        draw_seed(ids)


@torch.compiler.disable
def before_stage(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The stage's forward pre-hook. It returns the arguments of `forward`."""
    stage, call = model.stage, running_stage()
    kwargs = name_received_tensor(stage, args, kwargs)
    if call is None:
        return (), kwargs
    ids = kwargs["input_ids"]
    if "input_ids" not in call.all_kwargs[0] and call.module is model and stage.count > 1:
        raise TypeError(NEEDS_WHOLE_BATCH)
    check_ids(ids, kwargs.get("labels"), model._device())
    step = _steps.get(call.schedule)
    if step is None or step.all_kwargs is not call.all_kwargs:
        step = _steps[call.schedule] = _Step(call, _generator(ids.device))
    if stage.index not in step.checked_stages:
        if (call.stage.stage_index, call.stage.num_stages) != stage:
            raise ValueError(
                f"the model was built with stage={tuple(stage)}, but its PipelineStage is "
                f"{call.stage.stage_index} of {call.stage.num_stages}"
            )
        _check_micro_batches(call, ids)
        if call.splits_backward:
            _prepare_for_split_backward(call)
        step.checked_stages.add(stage.index)

    if kwargs.get("num_items_in_batch") is not None:
        if call.averages_gradients and len(call.all_kwargs) > 1:
            raise ValueError(
                "with num_items_in_batch the losses add up to the batch's, and the schedule would "
                "divide their gradients again: pass it scale_grads=False"
            )
    elif _has_loss(model, kwargs):
        if "labels" not in call.all_kwargs[0]:
            raise ValueError(
                "the loss needs the whole batch's count of targets: pass labels, or "
                "num_items_in_batch, to schedule.step"
            )
        if step.targets is None:
            step.targets = _count_targets(call.all_kwargs)
        kwargs = {**kwargs, "num_items_in_batch": step.targets}
    if call.inputs is None and not stage.is_first:  # or the checks across ranks would see garbage
        kwargs = {**kwargs, "hidden": kwargs["hidden"].nan_to_num() * 0}
    if _drops(model):
        _generator(ids.device).set_state(step.states.get(stage.index, step.first_state))
        _skip_dropout(layer_numbers(stage, model._built_from.num_hidden_layers).start, ids)
    return (), kwargs


@torch.compiler.disable
def after_stage(model: Any, _args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """The stage's forward hook. It returns the output."""
    call = running_stage()
    if call is None:
        return output
    step, ids, layers = (
        _steps[call.schedule],
        kwargs["input_ids"],
        model._built_from.num_hidden_layers,
    )
    if _drops(model) and call.inputs is None:
        _generator(ids.device).set_state(step.first_state)
    elif _drops(model):
        _skip_dropout(layers - layer_numbers(model.stage, layers).stop, ids)
        step.states[model.stage.index] = _generator(ids.device).get_state()
    if call.has_backward and call.splits_backward and not model.stage.is_last:
        # After a frozen stage, the next would have no input pass, in which to find its parameters.
        return output if output.requires_grad else output.detach().requires_grad_()
    if _has_loss(model, kwargs) and kwargs["num_items_in_batch"] is step.targets:
        return output * len(call.all_kwargs)  # by torch's convention, their mean is the batch's
    return output
