"""The pipeline stages that together make one export. A whole model is a pipeline of one."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tpnorm.hf.verify import check_model
from tpnorm.models.config import differences
from tpnorm.models.decoder import Decoder
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.pipelining import PPGroup, check_whole_pipeline, pipeline_group


class Stages:
    """This rank's stages of a model, and the group that has the others. All ranks must make it.

    It raises on all of them unless every stage is there once, and is what the config describes.

    Attributes:
        models: this rank's stages.
        peers: all ranks of all stages.
        leads: whether this is the first of the ranks that hold these stages.
    """

    def __init__(
        self, model: Decoder, other_stages: Sequence[Decoder] = (), pp_group: PPGroup = None
    ) -> None:
        self.models = [model, *other_stages]
        are_stages = all(isinstance(m, Decoder) and m.stage is not None for m in self.models)
        if not are_stages and (len(self.models) > 1 or pp_group is not None):
            raise TypeError("other_stages and pp_group are for models that were given a stage")
        own = [m.stage for m in self.models if m.stage is not None]
        self._pp_group, self._device = pipeline_group(pp_group, own), model._device()
        of_stage = Peers.of(model)
        self.leads = of_stage.first
        self.peers = Peers([*of_stage.groups, self._pp_group], self._device)
        if own:
            check_whole_pipeline([stage for theirs in self.gather(own) for stage in theirs])
        with self.peers.agreeing():  # `check_model` fails on all ranks of a stage, or on none
            config = self.gather(model._built_from)[0]
            for stage in self.models:
                if theirs := differences(stage._built_from, config):
                    raise ValueError(f"the stages are of different models: only one has {theirs}")
                check_model(stage, of_stage)

    def gather(self, value: Any) -> list[Any]:
        """Return the small `value` of each rank of `pp_group`."""
        return Peers([self._pp_group], self._device).gather(value)

    def merge(self, small: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Return one dict in the stages' order, from every rank's dict for each of its `models`."""
        own = [(m.stage, items) for m, items in zip(self.models, small, strict=True)]
        of_all = sorted(chain(*self.gather(own)), key=lambda pair: pair[0])
        return {name: value for _, items in of_all for name, value in items.items()}

    def collect(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the first rank of all the CPU tensors of each rank that `leads`, and return them."""
        group = self._pp_group
        if group is None or not self.leads:
            return tensors
        with torch.cuda.device(self.peers.gpu):  # NCCL sends objects through the current device
            if group.rank():
                dist.send_object_list([tensors], group=group, group_dst=0)
                return {}
            for rank in range(1, group.size()):
                received: list[Any] = [None]
                dist.recv_object_list(received, group=group, group_src=rank)
                tensors = tensors | received[0]
        return tensors
