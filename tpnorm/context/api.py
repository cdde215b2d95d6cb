"""`context_parallel`, which is all that a `cp_group` argument does."""

import torch.distributed as dist
from torch import nn

from tpnorm.context.replicas import Replicas
from tpnorm.ops.checks import check_flags
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.layout import Sharding, sharding_of
from tpnorm.parallel.plain_shards import guard_fsdp
from tpnorm.torch_internals import FSDP_MARK


def context_parallel(module: nn.Module, cp_group: TPGroup, *, reduce_grad: bool = True) -> None:
    """Make `module` work on this rank's stripe of each row, in place.

    Its attention then gathers the group's keys and values, its norms draw the dropout masks of one
    process, and backward averages all its parameters' gradients over the group.

    Args:
        module: a model whose tokens see each other only in `ParallelAttention`s.
        reduce_grad: False leaves that average to you.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    check_flags(reduce_grad=reduce_grad)
    cp = as_group(cp_group, "cp_group")
    if cp.size == 1:
        return
    layers = [(part, found) for part in module.modules() if (found := sharding_of(part))]
    for _, sharding in layers:
        _check_groups(sharding, cp)
    mixers = [part for part in module.modules() if getattr(part, "mixes_tokens", False)]
    for mixer in mixers:
        if not hasattr(mixer, "_attend_across"):
            raise TypeError(
                f"{type(mixer).__name__} mixes tokens, but would see only one rank's of cp_group"
            )
    if not mixers:
        raise ValueError(f"module must hold a ParallelAttention, but is a {type(module).__name__}")
    weights = Replicas(module, cp, reduce_grad)
    for mixer in mixers:
        mixer._attend_across(weights, is_first=mixer is mixers[0])  # type: ignore[operator]
    for part, sharding in layers:
        sharding.cp = cp
        if FSDP_MARK in part.__dict__:
            guard_fsdp(part, sharding)


def _check_groups(sharding: Sharding, cp: Group) -> None:
    def ranks(group: Group) -> set[int]:
        return set(dist.get_process_group_ranks(group.process_group))

    if sharding.cp.size > 1 and ranks(sharding.cp) != ranks(cp):
        raise ValueError(f"a {sharding.owner} of this module already has another cp_group")
    if sharding.group.size > 1 and len(shared := ranks(sharding.group) & ranks(cp)) > 1:
        raise ValueError(
            f"ranks {sorted(shared)} share both tp_group and cp_group, which must be two axes of "
            "a mesh, such as mesh['tp'] and mesh['cp']"
        )
