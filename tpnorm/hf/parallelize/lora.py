"""PEFT's LoRA on a parallelized model, whether it is added before or after `parallelize`.

An adapter is whole on every rank, as in one process, and its gradients are summed. The factor that
touches a linear's split features takes that linear's role, and the other runs as any whole linear.
"""

import types
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tpnorm.hf.parallelize.calls import watch_calls
from tpnorm.hf.parallelize.parameters import place, reader_of
from tpnorm.hf.parallelize.sublayers import give_role
from tpnorm.parallel.parameters import as_slices, local_box
from tpnorm.torch_internals import child_slots, parameter_slots, unwrap

_KNOWN = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding")


def _path(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def adapted_layers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Return PEFT's wrappers in the model, each with the layer that it wraps."""
    found = {}
    for module in model.modules():
        if _path(module).startswith("peft.tuners.") and "base_layer" in child_slots(module):
            found[module] = child_slots(module)["base_layer"]
    return found


def check_adapter(wrapper: Any) -> None:
    """Refuse a kind of adapter that would compute something else on a split layer."""
    variants = [
        type(variant).__name__ for variant in vars(wrapper).get("lora_variant", {}).values()
    ]
    if _path(wrapper) not in _KNOWN or variants:
        raise ValueError(
            f"parallelize supports PEFT's plain LoRA on linears and embeddings, but got a "
            f"{variants[0] if variants else _path(wrapper)}"
        )


def adopt_adapters(wrapper: Any) -> None:
    """Replicate the wrapper's new parameters, and give its factors their roles."""
    base = wrapper.base_layer
    group, role = base._sharding.group, vars(base).get("_role")
    place(list(wrapper.modules()), {}, group, parameter_slots(base)["weight"].device)
    watch_calls(wrapper)
    for name in wrapper.lora_A if role is not None else ():
        first, second = wrapper.lora_A[name], wrapper.lora_B[name]
        give_role(first if role.kind == "row" else second, role)
        if role.kind == "second":
            reader_of(first).inner.add("weight")
    for method in (update_layer, get_delta_weight):
        vars(wrapper)[method.__name__] = types.MethodType(method, wrapper)


def update_layer(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Let PEFT add an adapter, and adopt it."""
    config = kwargs.get("config") or next(
        (a for a in args if hasattr(a, "init_lora_weights")), None
    )
    start = getattr(config, "init_lora_weights", True)
    if start not in (True, False, "gaussian", "orthogonal") or getattr(config, "use_dora", False):
        raise ValueError(
            "a parallelized model takes plain LoRA that starts from random weights, but got "
            + (
                "use_dora=True"
                if config.use_dora
                else f"init_lora_weights={start!r}: call get_peft_model before parallelize"
            )
        )
    type(wrapper).update_layer(wrapper, *args, **kwargs)
    check_adapter(wrapper)
    adopt_adapters(wrapper)


def get_delta_weight(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the adapter's product as the base weight is split, so that `merge` can add it."""
    delta = type(wrapper).get_delta_weight(wrapper, *args, **kwargs)
    base = wrapper.get_base_layer()
    weight = parameter_slots(base)["weight"]
    if isinstance(weight, DTensor) or weight.shape == delta.shape:
        return delta
    return unwrap(delta)[
        as_slices(local_box(weight, base._sharding.layouts["weight"], base._sharding.group))
    ]


def _whole_features(wrapper: Any, base: Any) -> tuple[int, int]:
    if isinstance(base, nn.Embedding):
        return base.num_embeddings, base.embedding_dim
    return base.in_features, base.out_features


@nn.modules.module.register_module_module_registration_hook
def _notice_wrapper(wrapper: Any, name: str, base: nn.Module | None) -> None:
    """See PEFT wrap a layer of a parallelized model. This is a global hook."""
    if name != "base_layer" or base is None or reader_of(base) is None:
        return
    if _path(wrapper).startswith("peft."):
        check_adapter(wrapper)
        vars(wrapper)["update_layer"] = types.MethodType(update_layer, wrapper)
        if isinstance(base, nn.Linear | nn.Embedding):  # PEFT would take a shard's sizes
            vars(wrapper)["_get_in_out_features"] = types.MethodType(_whole_features, wrapper)
