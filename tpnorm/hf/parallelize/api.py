"""`parallelize`, which checks a model, makes a plan, and applies it."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpnorm.hf.parallelize import lora
from tpnorm.hf.parallelize.install import install, sharded_dims
from tpnorm.hf.parallelize.plan import NOT_RUN, Plan, make_plan
from tpnorm.hf.whole import is_peft_model, is_pretrained_model, mark_parallelized
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.guard import watch_of
from tpnorm.parallel.layout import sharding_of
from tpnorm.torch_internals import devices_served, is_on_nccl

ModelT = TypeVar("ModelT", bound=nn.Module)


def parallelize(model: ModelT, tp_group: TPGroup) -> ModelT:
    """Make a transformers model tensor- and sequence-parallel, in place, and return it.

    The model keeps its class, forward, outputs and parameter names. It gets the first rank's
    weights, and only this rank's shards move to the group's device, so load it on the CPU. Every
    rank then gives it the same batch. `model.whole_sublayers` names the sublayers that could not
    be split, with the reasons. A model that cannot be checked is refused, and left as it was.

    Args:
        model: a `PreTrainedModel`, or one with PEFT's LoRA.
        tp_group: a 1-D mesh, which makes the parameters DTensors, or a process group.
    """
    group = as_group(tp_group)
    core = _pretrained_model(model)
    device = _device_for(core, group)
    has_peers = group.size > 1 and watch_of(group).has_peers
    peers = Peers([group.process_group] if has_peers else [], device)
    with peers.agreeing():
        _check_model(core)
        adapters = lora.adapted_layers(core)
        for wrapper, base in adapters.items():
            lora.check_adapter(wrapper, base)
        plan = make_plan(core, adapters, group.size, device)
        dims = sharded_dims(core, plan, adapters)
    layouts = [
        (name, p.shape, p.dtype, p.requires_grad, dims.get(p))
        for name, p in core.named_parameters()
    ]
    if any([theirs != layouts for theirs in peers.gather(layouts)]):
        raise ValueError(
            "the ranks of tp_group have different models, or have frozen other weights"
        )

    install(core, plan, dims, group, device)
    for wrapper in adapters:
        lora.adopt_adapters(wrapper)
    _report(core, plan, group)
    mark_parallelized(model, group)
    return model


def _pretrained_model(model: Any) -> Any:
    core = model.get_base_model() if is_peft_model(model) else model
    if not is_pretrained_model(core):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    return core


def _device_for(model: nn.Module, group: Group) -> torch.device:
    """Return where this rank's shards go: to this rank's GPU, if the group works on GPUs."""
    present = next(model.parameters()).device
    if group.process_group is None:
        return present
    served = devices_served(group.process_group) if group.mesh is None else {group.mesh.device_type}
    wants_gpu = "cpu" not in served or (group.mesh is None and is_on_nccl(group.process_group))
    if present.type == "cuda" and "cuda" in served:
        return present
    return torch.device("cuda", torch.cuda.current_device()) if wants_gpu else torch.device("cpu")


def _check_model(model: Any) -> None:
    if any(map(sharding_of, model.modules())):
        raise ValueError("model is parallelized already, or has layers of tpnorm")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "model is quantized, and its weights cannot be split: load it in 16 or 32 bits"
        )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(
                f"{name} is a DTensor: load without tp_plan, and call parallelize before FSDP2"
            )
        if parameter.is_meta:
            raise ValueError(
                f"{name} is on the meta device: load the model on the CPU, without device_map"
            )
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError("device_map has spread the model over several devices: load it on the CPU")


def _report(model: Any, plan: Plan, group: Group) -> None:
    names = {module: name for name, module in plan.twin.model.named_modules()}
    model.whole_sublayers = {names[module]: reason for module, reason in plan.whole.items()}
    by_reason: dict[str, list[str]] = {}
    for name, reason in model.whole_sublayers.items():
        if reason != NOT_RUN:
            by_reason.setdefault(reason, []).append(name)
    if by_reason and group.size > 1 and group.rank == 0:
        lines = [
            f"{found[0]}{f' and {len(found) - 1} more' if found[1:] else ''} ({reason})"
            for reason, found in by_reason.items()
        ]
        warnings.warn(f"these sublayers run whole on every rank: {'; '.join(lines)}", stacklevel=3)
