"""The vocabulary-parallel embedding."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tpnorm.fused.embedding import main_grad_embedding
from tpnorm.fused.matmul import autocast_dtype, check_main_grad
from tpnorm.layers.base import Device, ParallelModule
from tpnorm.ops import checks
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.empty_shards import bypass_if_empty, check_own_unit
from tpnorm.parallel.group import TPGroup, check_even_split, chunk_range
from tpnorm.parallel.guard import check_replicated, checked_ids, guard_forward
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import add_parameter, init_random, local_box, to_local
from tpnorm.torch_internals import FSDP_MARK, unwrap


class VocabParallelEmbedding(ParallelModule):
    """An embedding whose rows are split over the ranks, as `torch.chunk` splits them.

    Whole ids `[s, b]` -> this rank's tokens `[s / tp, b, embedding_dim]`: forward reduce-scatters
    and backward all-gathers. Without sequence parallelism forward all-reduces. Checking the ids
    waits for the device.
    """

    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        init_std: float = 1.0,
        tp_group: TPGroup = None,
        sequence_parallel: bool = True,
        seq_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tp_group, sequence_parallel, seq_dim)
        checks.check_integer("num_embeddings", num_embeddings)
        checks.check_integer("embedding_dim", embedding_dim)
        checks.check_number("init_std", init_std, 0)
        if padding_idx is not None:
            checks.check_integer("padding_idx", padding_idx, -num_embeddings)
            checks.check_number("padding_idx", padding_idx, -num_embeddings, num_embeddings - 1)
            padding_idx %= num_embeddings
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.init_std = padding_idx, init_std
        rows = chunk_range(num_embeddings, self._group.size, self._group.rank)
        self._start, self._stop = rows.start, rows.stop
        add_parameter(self, "weight", Layout((num_embeddings, embedding_dim), 0), device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        init_random(self, "weight", lambda t, rng: t.normal_(0, self.init_std, generator=rng))
        rows = local_box(self.weight, self._sharding.layouts["weight"], self._group)[0]
        if self.padding_idx is not None and self.padding_idx in rows:
            unwrap(self.weight)[self.padding_idx - rows.start] = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and FSDP_MARK in self.__dict__ and self._start == self._stop:
            bypass_if_empty(self.weight, value)
        elif name == "__class__" and issubclass(value, FSDPModule):
            check_own_unit(type(self).__name__, self.weight, self.num_embeddings, self._group.size)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, tp={self._group.size}"

    def forward(self, input_ids: Tensor) -> Tensor:
        return self._embed(input_ids, check_values=True)

    def look_up(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings of ids whose range the caller checks itself."""
        return self._embed(input_ids, check_values=False)

    def _embed(self, input_ids: Tensor, check_values: bool) -> Tensor:
        group, weight = self._group, to_local(self.weight)
        checks.check_ids("input_ids", input_ids, weight.device)
        if group.size > 1 and self.sequence_parallel:
            check_even_split("input_ids", input_ids, self.seq_dim, group)
        guard_forward(self)
        if group.size > 1 and torch.compiler.is_compiling():
            input_ids = checked_ids(input_ids, group.name, group.argument)
        check_replicated("input_ids", input_ids, group)
        if check_values:
            checks.check_id_range("input_ids", input_ids, self.num_embeddings)
        embed: Any = F.embedding
        dtype = weight.dtype
        if self._sharding.main_grad:
            check_main_grad(self, weight)
            if autocast_dtype(weight):  # the weight is then a 16-bit copy of a float32 table
                dtype = weight.main_grad.dtype
            embed = partial(main_grad_embedding, dtype=dtype)
        if group.size == 1:
            return embed(input_ids, weight, self.padding_idx)
        start, stop, padding = self._start, self._stop, self.padding_idx
        padding = padding - start if padding is not None and start <= padding < stop else None
        if start == stop:  # a rank with no rows still takes part in backward
            embed, weight = F.embedding, F.pad(weight, (0, 0, 0, 1)).to(dtype)
        elsewhere = (input_ids < start) | (input_ids >= stop)
        found = embed((input_ids - start).masked_fill(elsewhere, 0), weight, padding)
        found = found.masked_fill_(elsewhere[..., None], 0)
        steps = ("reduce_scatter", "gather") if self.sequence_parallel else ("sum", "keep")
        return collective(found, group, self.seq_dim, *steps)
