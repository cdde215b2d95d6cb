"""Checksums of tensors, and what it means if the ranks' checksums differ or agree.

A checksum is one row of a few sums in which every element counts, and then the tensor's norm. Two
tensors' checksums are about as far apart as the tensors, so rounding can be told from a mistake.

Each `judge_` function takes the tensors' names and all ranks' checksums, `[rank, tensor, column]`,
and raises a ValueError if they show a mistake. Every rank has the same numbers, so all raise.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.torch_internals import unwrap

_COLUMNS = 61  # a prime, so that no weight's rows line up with it
_NEGLIGIBLE = 1e-3  # of the largest tensor: a gradient that is really zero is all rounding
_SAMPLES = 4096
# Replicas differ by rounding, since each is reduced over another data-parallel group, perhaps in
# bfloat16. These bound the relative distance that rounding may explain.
WEIGHT_TOLERANCE, LOOSE_TOLERANCE = 2e-2, 1e-1

UNKNOWN_SPLIT = (
    "tpnorm does not know how it is split. Give a module that sees only this rank's tokens to "
    "tpnorm.replicate, and a parameter of which each rank holds a part to tpnorm.shard_parameter"
)


def checksum(tensor: Tensor) -> Tensor:
    """The checksum of a floating-point tensor, or of a DTensor's local part."""
    flat = unwrap(tensor).detach().to_dense().reshape(-1)
    flat = flat.float() if flat.itemsize == 1 else flat  # torch cannot sum FP8
    whole_rows, wide = (
        len(flat) - len(flat) % _COLUMNS,
        torch.promote_types(flat.dtype, torch.float),
    )
    sums = flat[:whole_rows].view(-1, _COLUMNS).sum(0, dtype=wide)
    sums += F.pad(flat[whole_rows:], (0, whole_rows + _COLUMNS - len(flat)))
    return torch.cat([sums, torch.linalg.vector_norm(flat, dtype=wide)[None]]).float()


def of_input(x: Tensor) -> Tensor:
    """An exact hash of a tensor of integers, or the checksum of a sample of a tensor of floats."""
    flat = x.detach().reshape(-1)
    if x.is_floating_point() or x.is_complex():
        return checksum(flat[:: len(flat) // _SAMPLES | 1].real.float())
    return (flat * torch.arange(1, len(flat) + 1, device=x.device).pow(3)).sum()[None]


def of_replica(weight: Tensor) -> Tensor:
    """The checksum of a replicated weight.

    A long run's rounding adds up, so the norm that it is measured against is raised: to a floor
    for a bias that stays near zero, and further for 16 bits, in which every update is rounded too.
    """
    row = checksum(weight)
    row[-1].clamp_(min=0.1 * unwrap(weight).numel() ** 0.5)
    row[-1] *= LOOSE_TOLERANCE / WEIGHT_TOLERANCE if weight.itemsize < 4 else 1
    return row


def of_shard(shard: Tensor, dim: int) -> Tensor:
    """The checksum of a shard, which is only ever compared for equality.

    All ranks may rightly have the same shard if it is empty, or constant along its split `dim`, as
    a bias of zeros is. It then gets NaNs, which equal nothing.
    """
    local = unwrap(shard).detach()
    row = checksum(local)
    if dim >= local.dim() or not local.numel():  # FSDP1 flattens its parameters
        return row * torch.nan
    least, most = local.aminmax(dim=dim)
    row[-1] += most.argmax()  # the shards of an identity matrix can have the same sums
    return row.where((least != most).any(), torch.nan)


def repeats(whole: Tensor, dim: int, ranks: int) -> bool:
    """Whether a whole weight rightly has identical shards that are not constant, as a tiled one."""
    first, *others = whole.chunk(ranks, dim)
    if not others or whole.is_meta or not torch.equal(first, others[0]):
        return False
    return not torch.equal(*first.aminmax(dim=dim))


def differing(checksums: Tensor, tolerance: float) -> Tensor:
    """For each tensor, whether some rank's is further from the first rank's than `tolerance`."""
    norms = checksums[..., -1].amax(0)
    distances = torch.linalg.vector_norm(checksums - checksums[0], dim=-1).amax(0)
    return distances > tolerance * norms.clamp(min=_NEGLIGIBLE * norms.max())


def refuse(names: Sequence[str], guilty: Tensor, problem: str) -> None:
    """Raise a ValueError that begins with the first name for which `guilty` is true, if any."""
    if found := [name for name, flag in zip(names, guilty.tolist(), strict=True) if flag]:
        others = f" (like {len(found) - 1} more)" if found[1:] else ""
        raise ValueError(f"{found[0]}{others} {problem}")


def judge_inputs(names: Sequence[str], checksums: Tensor, group: str = "tp_group") -> None:
    """Refuse whole inputs that differ: integers at all, and floats beyond rounding."""
    if checksums.is_floating_point():
        guilty = differing(checksums, LOOSE_TOLERANCE)
    else:
        guilty = (checksums != checksums[0]).any(0).any(-1)
    refuse(
        names,
        guilty,
        f"must be the same on every rank of {group}, but differs. The ranks of a group work on one "
        "batch: give a data loader, a sampler or a seed the data-parallel rank, not the global one",
    )


def judge_shards(names: Sequence[str], checksums: Tensor) -> None:
    refuse(
        names,
        (checksums == checksums[0]).all(0).all(-1),
        "has the same shard on every rank of tp_group, where each needs its own part. That follows "
        "from loading one rank's state_dict on all, and from torch.nn.init on ranks that are "
        "seeded alike. Use tpnorm.full_state_dict and tpnorm.load_full_state_dict",
    )


def judge_replicas(names: Sequence[str], checksums: Tensor) -> None:
    refuse(
        names,
        differing(checksums, WEIGHT_TOLERANCE),
        "must be the same on every rank of tp_group, but differs. That follows from loading on "
        "some ranks only, and from torch.nn.init on ranks that are seeded differently. Give every "
        "rank the same state with tpnorm.load_full_state_dict",
    )


def judge_gradients(names: Sequence[str], checksums: Tensor, *, least_error: float) -> None:
    """Refuse replicas' gradients that differ, if only by a factor of `1 + least_error`.

    Rounding moves the sums up and down at random, and a factor moves them all one way. So their
    median ratio shows a factor that is far too near 1 for a tolerance to find.
    """
    sums = checksums[..., :-1].flatten(1)
    sums = sums[:, (sums.isfinite() & (sums != 0)).all(0)]
    count = sums.shape[1]
    for rank, ratios in enumerate(sums / sums[0] if count >= 8 else ()):
        factor = ratios.median()
        if abs(factor - 1) > least_error + 20 * (ratios - factor).abs().median() / count**0.5:
            raise ValueError(
                f"rank {rank} of tp_group has stepped with {factor:.4f} times the first rank's "
                "gradient for parameters that both hold, which then drift apart. torch's "
                "clip_grad_norm_ and GradScaler see one rank's plain shards only: use "
                "tpnorm.clip_grad_norm_ and ShardedGradScaler, or a DeviceMesh as tp_group"
            )
    refuse(
        names,
        differing(checksums, LOOSE_TOLERANCE),
        "is replicated, but has another gradient on each rank of tp_group. Where each rank sees "
        "its own tokens, it needs reduce_grad=True, and must be used in a call of its module",
    )


def judge_unknown(names: Sequence[str], pairs: Tensor) -> None:
    """Refuse a parameter that began the same on all ranks, and has another gradient on each.

    Each has two checksums: of its first values, and of its gradient.
    """
    first, gradients = pairs.unbind(2)
    guilty = (first == first[0]).all(0).all(-1) & differing(gradients, LOOSE_TOLERANCE)
    refuse(names, guilty, f"has another gradient on each rank of tp_group, and {UNKNOWN_SPLIT}")
