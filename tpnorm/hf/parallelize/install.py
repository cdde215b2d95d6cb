"""Changes a model as its plan says."""

import functools
import types
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tpnorm.hf.parallelize import calls, fusions, rules  # noqa: F401
from tpnorm.hf.parallelize.cuts import attribute
from tpnorm.hf.parallelize.experts import experts_forward
from tpnorm.hf.parallelize.formulas import has_plain_rope, mlp_formula
from tpnorm.hf.parallelize.loss import causal_lm_loss
from tpnorm.hf.parallelize.parameters import Activity, adopt, first_ranks_part, place, reader_of
from tpnorm.hf.parallelize.plan import Plan, SublayerPlan
from tpnorm.hf.parallelize.rope import forward_with_fused_rope
from tpnorm.hf.parallelize.sublayers import (
    Role,
    SplitSublayer,
    give_role,
    set_forward,
    sublayer_forward,
)
from tpnorm.hf.whole import is_pretrained_model
from tpnorm.parallel.group import Group
from tpnorm.torch_internals import buffer_slots, parameter_slots


def _roles(found: SublayerPlan) -> dict[nn.Module, Role]:
    cut = found.cut
    roles = {m: Role("second" if m in cut.second else "column", c) for m, c in cut.columns.items()}
    return (
        roles
        | dict.fromkeys(cut.shared, Role("shared", None))
        | {cut.row: Role("row", cut.row_cut)}
    )


def sharded_dims(model: Any, plan: Plan, adapters: dict[Any, Any]) -> dict[Tensor, int]:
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


def install(
    model: Any, plan: Plan, dims: dict[Tensor, int], group: Group, device: torch.device
) -> None:
    """Shard the parameters along `dims`, and give the modules their forwards."""
    real, modules = plan.twin.originals, list(model.modules())
    place(modules, dims, group, device)
    for module in modules:
        slots = buffer_slots(module)
        for name, buffer in slots.items():
            if buffer is not None:
                slots[name] = first_ranks_part(buffer, None, group, device)
        if next(module.parameters(), None) is not None and not is_pretrained_model(module):
            calls.watch_calls(module)
    for norm, formula in plan.norms.items():
        real[norm].__dict__["_formula"] = formula
        set_forward(real[norm], fusions.norm_forward)
    for experts, experts_formula in plan.experts.items():
        real[experts].__dict__["_formula"] = experts_formula
        set_forward(real[experts], experts_forward)
    for sublayer, found in plan.sublayers.items():
        _split_sublayer(sublayer, found, plan, group)

    layers = [real[layer] for layer in plan.layers]
    for layer in layers:
        layer.__dict__["_for_checkpoint"] = functools.partial(calls.for_checkpoint, group)
    for module in filter(is_pretrained_model, modules):
        adopt(module, group)
        module.__dict__["resize_token_embeddings"] = _refuse_resizing
        is_text_model = layers[-1] in module.modules()
        calls.watch_model(module, layers[-1] if is_text_model else None, plan.leaks)
    if getattr(model.loss_function, "__name__", None) == "ForCausalLMLoss":
        model.loss_function = functools.partial(causal_lm_loss, model.loss_function)
    if hasattr(type(model), "generate"):
        calls.sample_together(model)


def _refuse_resizing(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("the embedding is split: call resize_token_embeddings before parallelize")


def _split_sublayer(twin: nn.Module, found: SublayerPlan, plan: Plan, group: Group) -> None:
    real, cut = plan.twin.originals, found.cut
    module, paths = real[twin], {part: path for path, part in twin.named_modules()}
    activity = Activity()
    for linear, role in _roles(found).items():
        give_role(real[linear], role, activity)
    for first, *others in found.joint:
        real[first].__dict__["_followers"] = [real[other] for other in others]
    for (part, name), its_cut in cut.inner.items():
        reader_of(real[part]).set_inner(name, activity)
        if its_cut is not None:
            reader_of(real[part]).set_cut(name, its_cut)
    for norm, linear in cut.split_norms.items():
        real[norm].__dict__["_across"] = fusions.AcrossHeads(cut.columns[linear], group, activity)
        set_forward(real[norm], fusions.split_norm_forward)
    attributes = [
        (real[part], name, attribute(real[part], name, values[group.rank]))
        for (part, name), values in cut.attributes.items()
        if values[group.rank] != getattr(part, name)
    ]

    forward = forward_with_fused_rope(module) if has_plain_rope(module) else module.forward
    if (mlp := mlp_formula(twin)) is not None:
        fusions.set_mlp_formula(module, mlp)
        forward = types.MethodType(fusions.mlp_forward, module)
    linears = {paths[linear]: real[linear] for linear in _roles(found)}
    module.__dict__["_split"] = SplitSublayer(
        group=group,
        forward=forward,
        activity=activity,
        linears=linears,
        attributes=attributes,
        heads=cut.heads,
        has_dropout=twin in plan.with_dropout,
        is_layer=twin in plan.layers,
    )
    set_forward(module, sublayer_forward)
