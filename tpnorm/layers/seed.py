"""The dropout seed of replicated activations."""

import torch
from torch import Tensor

from tpnorm.ops.dropout import draw_seed
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group


def first_ranks_seed(x: Tensor, group: Group) -> Tensor:
    """Replicas need one mask, however the ranks were seeded."""
    seed = draw_seed(x)
    if isinstance(seed, int):
        seed = x.new_full((), seed, dtype=torch.int64)
    return comm.broadcast(seed, group)
