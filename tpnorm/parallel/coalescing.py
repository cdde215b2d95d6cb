"""Scopes in which all summed gradients share one all-reduce."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tpnorm.parallel.layout import Sharding, sharding_of
from tpnorm.parallel.reduction import coalesce, sums_gradients
from tpnorm.parallel.replication import swap_in


def _is_unit(module: nn.Module) -> bool:
    """Whether a module inside a scope needs a scope of its own.

    An FSDP2 unit's weights are still sharded when the outer forward starts. A compiled module must
    find the same state when activation checkpointing runs it again, after the outer scope's end.
    """
    if isinstance(module, FSDPModule):
        return True
    if torch.compiler.is_compiling():
        return False
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _members(module: nn.Module, found: list[tuple[nn.Module, Sharding]]) -> None:
    sharding = sharding_of(module)
    if sharding is not None and sharding.coalesced is None and sums_gradients(sharding):
        found.append((module, sharding))
    for child in module._modules.values():
        if child is not None and _is_unit(child):
            coalesce_grad_reduce(child)
        elif child is not None:
            _members(child, found)


def _open_scope(module: Any, args: Any) -> None:
    found: list[tuple[nn.Module, Sharding]] = []
    _members(module, found)
    module._coalescing.append(found)
    if not torch.is_grad_enabled():
        return
    by_group: dict[str, list[tuple[nn.Module, Sharding]]] = {}
    for member in found:
        by_group.setdefault(member[1].group.name, []).append(member)
    for members in by_group.values():
        coalesce(members)


def _close_scope(module: Any, args: Any, output: Any) -> None:
    if module._coalescing:  # an earlier hook may have raised before the scope opened
        for _, sharding in module._coalescing.pop():
            sharding.coalesced = None


def coalesce_grad_reduce(module: nn.Module) -> None:
    """Make the gradients that tpnorm sums under `module` travel in one all-reduce per backward.

    Call it once, before or after DDP or FSDP2 wrap the module. Each nested FSDP2 unit or
    compiled module gets an all-reduce of its own. It applies while `module` is being called; a
    layer called from outside still sums its gradients by itself.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        raise TypeError(
            f"module is a {type(module).__name__}, which is never called: pass its owner"
        )
    if "_coalescing" in module.__dict__:
        return
    module.__dict__["_coalescing"] = []
    # FSDP2 puts its own hook first, whichever is registered later, and so unshards before this.
    module.register_forward_pre_hook(_open_scope)
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook is swap_in:  # it takes its stand-ins from the scope
            module._forward_pre_hooks[key] = module._forward_pre_hooks.pop(key)
    module.register_forward_hook(_close_scope, always_call=True)
