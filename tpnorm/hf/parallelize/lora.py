"""PEFT's LoRA on a parallelized model, whether it is added before or after `parallelize`.

An adapter is whole on every rank, as in one process, and its gradients are summed. The factor that
touches a linear's split features takes that linear's role, and the other runs as any whole linear.
An adapter on a bare parameter, such as the experts', is added to it for the length of a call.
"""

import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.hf.parallelize.calls import watch_calls
from tpnorm.hf.parallelize.formulas import EXPERT_PARAMETERS
from tpnorm.hf.parallelize.parameters import for_own_tokens, place, reader_of
from tpnorm.hf.parallelize.sublayers import give_role
from tpnorm.parallel.parameters import as_slices, group_box
from tpnorm.torch_internals import child_slots, parameter_slots, unwrap

_KNOWN = [f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper")]
_RANDOM_STARTS = (True, False, "gaussian", "orthogonal")


def _path(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _innermost(module: Any) -> Any:
    while _path(module).startswith("peft.tuners.") and "base_layer" in child_slots(module):
        module = module.base_layer
    return module


def _target(wrapper: Any) -> str:
    """Return the name of the parameter that the wrapper adapts."""
    return vars(wrapper).get("parameter_name", "weight")


def _set_methods(wrapper: Any, **methods: Any) -> None:
    vars(wrapper).update({name: types.MethodType(f, wrapper) for name, f in methods.items()})


def adapted_layers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Return PEFT's wrappers in the model, each with the layer that it wraps."""
    return {m: base for m in model.modules() if (base := _innermost(m)) is not m}


def check_adapter(wrapper: Any, base: nn.Module) -> None:
    """Refuse a kind of adapter that would compute something else on a split layer."""
    variants = [type(kind).__name__ for kind in vars(wrapper).get("lora_variant", {}).values()]
    if _path(wrapper) not in _KNOWN or variants:
        kind = variants[0] if variants else _path(wrapper)
        raise ValueError(f"parallelize supports PEFT's plain LoRA, but got a {kind}")
    if "parameter_name" in vars(wrapper) and isinstance(base, nn.Linear | nn.Embedding):
        raise ValueError("name a linear or an embedding in target_modules, not target_parameters")


def adopt_adapters(wrapper: Any) -> None:
    """Replicate the wrapper's new parameters, and give its factors their roles."""
    base = _innermost(wrapper)
    group, role = base._sharding.group, vars(base).get("_role")
    place(list(wrapper.modules()), {}, group, next(base.parameters()).device)
    watch_calls(wrapper)
    for name in wrapper.lora_A if role is not None else ():
        first, second = wrapper.lora_A[name], wrapper.lora_B[name]
        give_role(first if role.kind == "row" else second, role, base._activity)
        if role.kind == "second":
            reader_of(first).set_inner("weight", base._activity)
    _take_over(wrapper)


def _take_over(wrapper: Any) -> None:
    _set_methods(wrapper, update_layer=_update_layer, get_delta_weight=_delta_weight)
    if "parameter_name" in vars(wrapper):
        _set_methods(wrapper, get_param=_like_whole_parameter, _activate_lora=_added_to_parameter)
    else:  # PEFT would take a shard's sizes
        _set_methods(wrapper, _get_in_out_features=_whole_features)


def _update_layer(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Let PEFT add an adapter, and adopt it."""
    for config in (*args, *kwargs.values()):
        if getattr(config, "use_dora", False):
            raise ValueError("parallelize supports PEFT's plain LoRA, but got use_dora=True")
        if getattr(config, "init_lora_weights", True) not in _RANDOM_STARTS:
            raise ValueError(
                f"init_lora_weights={config.init_lora_weights!r} needs whole weights: call "
                "get_peft_model before parallelize"
            )
    type(wrapper).update_layer(wrapper, *args, **kwargs)
    check_adapter(wrapper, _innermost(wrapper))
    adopt_adapters(wrapper)


def _delta_weight(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the adapter's product as the base weight is split, so that `merge` can add it."""
    delta, base = type(wrapper).get_delta_weight(wrapper, *args, **kwargs), _innermost(wrapper)
    weight: Any = parameter_slots(base).get(_target(wrapper))
    layout = base._sharding.layouts[_target(wrapper)]
    if isinstance(weight, DTensor) or weight.shape == delta.shape:
        return delta
    return delta[as_slices(group_box(layout, base._sharding.group))]


def _whole_features(wrapper: Any, base: Any) -> tuple[int, int]:
    if isinstance(base, nn.Embedding):
        return base.num_embeddings, base.embedding_dim
    return base.in_features, base.out_features


def _like_whole_parameter(wrapper: Any) -> Tensor:
    """Return a tensor with the whole shape, dtype and device, which is all that PEFT reads."""
    base, name = _innermost(wrapper), _target(wrapper)
    return (
        unwrap(parameter_slots(base).get(name))
        .new_empty(())
        .expand(base._sharding.layouts[name].shape)
    )


@contextmanager
def _added_to_parameter(wrapper: Any, adapters: Sequence[str]) -> Iterator[None]:
    """Have the parameter's reader add the adapters' products: for experts, this rank's only."""
    reader, name, deltas = reader_of(_innermost(wrapper)), _target(wrapper), []
    group, layout = reader.sharding.group, reader.sharding.layouts[name]
    for adapter in (adapter for adapter in adapters if adapter in wrapper.lora_A):
        if name in EXPERT_PARAMETERS and layout.dim is not None:
            *factors, scaling = wrapper.get_delta_factors(adapter)
            own = as_slices(group_box(layout, group))[0]
            left, right = [for_own_tokens(factor, group)[own] for factor in factors]
            deltas.append((left * scaling) @ right)
        elif name in reader.inner:
            raise ValueError(f"{name} is split by heads, and cannot be in target_parameters")
        else:
            deltas.append(type(wrapper).get_delta_weight(wrapper, adapter))
    before = reader.deltas
    reader.deltas = [*before, *[(name, delta) for delta in deltas]]
    try:
        yield
    finally:
        reader.deltas = before


@nn.modules.module.register_module_module_registration_hook
def _notice_wrapper(wrapper: Any, name: str, wrapped: nn.Module | None) -> None:
    """See PEFT wrap a layer of a parallelized model. This is a global hook."""
    is_peft = name == "base_layer" and wrapped is not None and _path(wrapper).startswith("peft.")
    if is_peft and reader_of(_innermost(wrapped)) is not None:
        check_adapter(wrapper, _innermost(wrapped))
        _take_over(wrapper)
