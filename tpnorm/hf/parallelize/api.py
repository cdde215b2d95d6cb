"""`parallelize`, which checks a model, makes a plan, and applies it."""

import functools
import types
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.hf.parallelize import calls, fusions, lora, rules  # noqa: F401
from tpnorm.hf.parallelize.cuts import attribute
from tpnorm.hf.parallelize.formulas import has_plain_rope, mlp_formula
from tpnorm.hf.parallelize.loss import causal_lm_loss
from tpnorm.hf.parallelize.parameters import adopt, place, reader_of
from tpnorm.hf.parallelize.plan import NOT_RUN, Plan, SublayerPlan, make_plan
from tpnorm.hf.parallelize.rope import forward_with_fused_rope
from tpnorm.hf.parallelize.sublayers import (
    Role,
    SplitSublayer,
    give_role,
    set_forward,
    sublayer_forward,
)
from tpnorm.hf.whole import mark_parallelized
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.guard import watch_of
from tpnorm.parallel.layout import sharding_of
from tpnorm.torch_internals import buffer_slots, devices_served, parameter_slots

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
        for wrapper in adapters:
            lora.check_adapter(wrapper)
        plan = make_plan(core, adapters, group.size, device)
        dims = _sharded_dims(core, plan, adapters)
    layouts = [
        (name, p.shape, p.dtype, p.requires_grad, dims.get(p))
        for name, p in core.named_parameters()
    ]
    if any([theirs != layouts for theirs in peers.gather(layouts)]):
        raise ValueError(
            "the ranks of tp_group have different models, or have frozen other weights"
        )

    _apply(core, plan, dims, group, device)
    for wrapper in adapters:
        lora.adopt_adapters(wrapper)
    _report(core, plan, group)
    mark_parallelized(model, group)
    return model


def _is_pretrained_model(module: Any) -> bool:
    return any([kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__])


def _pretrained_model(model: Any) -> Any:
    is_peft = type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")
    core = model.get_base_model() if is_peft else model
    if not _is_pretrained_model(core):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    return core


def _device_for(model: nn.Module, group: Group) -> torch.device:
    """Return where this rank's shards go: where the model is, if the group can work there."""
    present = next(model.parameters()).device
    if group.process_group is None:
        return present
    served = devices_served(group.process_group) if group.mesh is None else {group.mesh.device_type}
    if present.type in served and present.type != "meta":
        return present
    return (
        torch.device("cuda", torch.cuda.current_device())
        if "cpu" not in served
        else torch.device("cpu")
    )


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


def _roles(found: SublayerPlan) -> dict[nn.Module, Role]:
    cut = found.cut
    roles = {m: Role("second" if m in cut.second else "column", c) for m, c in cut.columns.items()}
    return (
        roles
        | dict.fromkeys(cut.shared, Role("shared", None))
        | {cut.row: Role("row", cut.row_cut)}
    )


def _sharded_dims(model: Any, plan: Plan, adapters: dict[Any, Any]) -> dict[Tensor, int]:
    """Return the dimension along which each sharded parameter is cut."""
    wanted: list[tuple[Any, int]] = []
    real = plan.twin.originals
    for found in plan.sublayers.values():
        for linear, role in _roles(found).items():
            if role.cut is not None:
                wanted.append((real[linear].weight, role.cut.dim))
                wanted.append((None if role.kind == "row" else real[linear].bias, 0))
    wanted += [(p, 0) for experts in plan.experts for p in real[experts].parameters()]
    # Embeddings and the head need no plan: `rules.py` has their lookup and their matmul.
    tables = [real[module] for module in plan.ran if isinstance(module, nn.Embedding)]
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    head = model.get_output_embeddings()
    head = adapters.get(head, head)
    for module in tables:
        is_plain = module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)
        if is_plain and module.num_embeddings >= (vocabulary or 0) / 2:
            wanted.append((parameter_slots(module).get("weight"), 0))
    if isinstance(head, nn.Linear):
        wanted += [(parameter, 0) for parameter in parameter_slots(head).values()]
    dims: dict[Tensor, int] = {}
    for parameter, dim in wanted:
        if parameter is not None and dims.setdefault(parameter, dim) != dim:
            raise ValueError(f"a tied weight of shape {tuple(parameter.shape)} is cut in two ways")
    return dims


def _apply(
    model: Any, plan: Plan, dims: dict[Tensor, int], group: Group, device: torch.device
) -> None:
    real, modules = plan.twin.originals, list(model.modules())
    place(modules, dims, group, device)
    for module in modules:
        slots = buffer_slots(module)
        slots.update({name: b.to(device) for name, b in slots.items() if b is not None})
        if next(module.parameters(), None) is not None and not _is_pretrained_model(module):
            calls.watch_calls(module)
    for norm, formula in plan.norms.items():
        real[norm].__dict__["_formula"] = formula
        set_forward(real[norm], fusions.norm_forward)
    for experts, experts_formula in plan.experts.items():
        real[experts].__dict__["_formula"] = experts_formula
        set_forward(real[experts], fusions.experts_forward)
    for sublayer, found in plan.sublayers.items():
        _split_sublayer(sublayer, found, plan, group)

    layers = [real[layer] for layer in plan.layers]
    for layer in layers:
        layer.__dict__["_for_checkpoint"] = functools.partial(calls.for_checkpoint, group)
    for module in filter(_is_pretrained_model, modules):
        adopt(module, group)
        is_text_model = layers[-1] in module.modules()
        calls.watch_model(module, layers[-1] if is_text_model else None, plan.leaks)
    if getattr(model.loss_function, "__name__", None) == "ForCausalLMLoss":
        model.loss_function = functools.partial(causal_lm_loss, model.loss_function)
    if hasattr(type(model), "generate"):
        calls.sample_together(model)


def _split_sublayer(twin: nn.Module, found: SublayerPlan, plan: Plan, group: Group) -> None:
    real, cut = plan.twin.originals, found.cut
    module, paths = real[twin], {part: path for path, part in twin.named_modules()}
    for linear, role in _roles(found).items():
        give_role(real[linear], role)
    for first, *others in found.joint:
        real[first].__dict__["_followers"] = [real[other] for other in others]
    for (part, name), its_cut in cut.inner.items():
        reader_of(real[part]).inner.add(name)
        if its_cut is not None:
            reader_of(real[part]).set_cut(name, its_cut)
    for norm, linear in cut.split_norms.items():
        real[norm].__dict__["_features"], real[norm].__dict__["_group"] = cut.columns[linear], group
        set_forward(real[norm], fusions.split_norm_forward)
    for (part, name), values in cut.attributes.items():
        setattr(real[part], name, attribute(real[part], name, values[group.rank]))

    forward = forward_with_fused_rope(module) if has_plain_rope(module) else module.forward
    if (mlp := mlp_formula(twin)) is not None:
        fusions.set_mlp_formula(module, mlp)
        forward = types.MethodType(fusions.mlp_forward, module)
    linears = {paths[linear]: real[linear] for linear in _roles(found)}
    module.__dict__["_split"] = SplitSublayer(
        group, forward, linears, cut.heads, twin in plan.with_dropout
    )
    set_forward(module, sublayer_forward)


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
