"""Keeps plain shards out of torch.distributed.checkpoint.

It takes a plain tensor for a replica, and would save one rank's shard for all. But first it asks
each value for two methods, which are set here on the instance, so that its type stays the same.
"""

import copy
from functools import partial
from typing import Any, NoReturn

from torch import nn

from tpnorm.parallel.layout import Sharding


def _refuse(name: str, *args: Any) -> NoReturn:
    raise TypeError(  # the loader replaces a ValueError's message
        f"{name} is one rank's shard, which torch.distributed.checkpoint would take for the whole: "
        "build the model with a DeviceMesh as tp_group, or use tpnorm.full_state_dict, or "
        "torch.save each rank's state_dict to a file of its own"
    )


def guard_plain_shards(sharding: Sharding, state: dict[str, Any], prefix: str) -> None:
    """Make a distributed save or load of these `state_dict` entries fail."""
    if sharding.group.size == 1 or sharding.group.mesh is not None:
        return
    for name, layout in sharding.layouts.items():
        shard = state.get(prefix + name)
        if layout.dim is not None and shard is not None and not isinstance(shard, nn.Parameter):
            shard.__getstate__ = partial(copy.copy, shard.__getstate__())  # pickles stay unmarked
            refusal = partial(_refuse, prefix + name)
            shard.__create_write_items__ = shard.__create_chunk_list__ = refusal
