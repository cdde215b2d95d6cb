"""A Llama-style decoder, from tpnorm's layers: the embedding, the layers, and the read-out."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tpnorm.context.api import context_parallel
from tpnorm.context.stripes import gather_context, sum_over_stripes
from tpnorm.fused.head import HeadOptions
from tpnorm.fused.log_probs import check_temperature, log_probs_of_head
from tpnorm.fused.loss import IGNORE_INDEX, loss_of_head
from tpnorm.fused.matmul import check_main_grad
from tpnorm.interleave.schedule import Schedule
from tpnorm.interleave.stacks import InterleavedLayer, run_interleaved
from tpnorm.layers.attention import check_group_size
from tpnorm.layers.base import Device, ParallelModule, check_options, is_plain
from tpnorm.layers.embedding import VocabParallelEmbedding
from tpnorm.layers.sublayer import TokenOptions
from tpnorm.models.batch import Batch, ReadOut, check_ids
from tpnorm.models.config import LlamaConfig
from tpnorm.models.experts import (
    Experts,
    check_balancing,
    experts_by_layer,
    recording,
    with_balancing_loss,
)
from tpnorm.models.layer import DecoderLayer, add_norm, call_layer
from tpnorm.models.scheduled import after_stage, before_stage
from tpnorm.models.stage import as_layer_inputs, check_stage, keep_own_parts, seeded_as_whole
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend
from tpnorm.parallel.collectives import collective, copy_to_group, gather_sequence
from tpnorm.parallel.group import TPGroup
from tpnorm.parallel.guard import check_replicated, guard_forward
from tpnorm.parallel.parameters import to_local
from tpnorm.parallel.plain_shards import through_ddp


class LlamaOutput(NamedTuple):
    """What `Llama` returns. One of the two is None."""

    loss: Tensor | None  # where labels are given
    logits: Tensor | None  # the whole [batch, length, vocabulary], where they are not


class Head(VocabParallelEmbedding):
    """An untied output weight, split like the embedding. Calling it makes FSDP2 gather it."""

    def forward(self, y: Tensor, read_out: Any) -> Tensor:  # type: ignore[override]
        guard_forward(self)
        return read_out(y, self.weight)


class _InterleavedDecoderLayer(InterleavedLayer, DecoderLayer):
    """The layer of a decoder with `interleave=True`."""


class Decoder(ParallelModule):
    """A tensor-parallel Llama. Every rank of the group passes the same batch.

    `main_grad`, `overlap` and `fp8` go to the layers' linear projections, `fp8_gate_up` to the
    MLPs, and `backend` to every kernel. With `interleave`, two halves of the batch take turns, as
    in `Interleaved`. The ranks of `cp_group` split each row too, and also all pass the same batch.

    With `stage=(index, count)`, it is one stage for `torch.distributed.pipelining`, with only
    that stage's layers. Only the first has an `embedding`, and only the last a `head`.

    In training mode, each token's loss gains `z_loss * logsumexp(logits)^2`.

    `forward` is `prepare`, `embed`, `run_layers` and `read_out`, each of which can be called alone.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        tp_group: TPGroup = None,
        cp_group: TPGroup = None,
        stage: tuple[int, int] | None = None,
        sequence_parallel: bool = True,
        seq_dim: int = 0,
        main_grad: bool = False,
        overlap: bool = False,
        fp8: bool = False,
        fp8_gate_up: bool = False,
        interleave: bool = False,
        z_loss: float = 0.0,
        backend: Backend = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tp_group, sequence_parallel, seq_dim)
        if not isinstance(config, LlamaConfig):
            raise TypeError(f"config must be a tpnorm.LlamaConfig, got {type(config)}")
        config = replace(deepcopy(config))  # checks the fields that were assigned to
        check_group_size("num_attention_heads", config.num_attention_heads, self._group.size)
        self._built_from = deepcopy(config)
        self.config, self.backend, self._windows = config, backend, config.sliding_windows()
        self.stage, self._seeds_of_other_stages = check_stage(stage, config), (0, 0)
        self._is_sparse = bool(config.sparse_layers())
        check_balancing(self)
        placement = self._placement(device if stage is None else "meta", dtype)
        std = config.initializer_range
        options = {**placement, "backend": backend}
        linear = {"init_std": std, "main_grad": main_grad, "overlap": overlap, "fp8": fp8}
        mlp = {**linear, "fp8_gate_up": fp8_gate_up}
        table = (config.vocab_size, config.hidden_size)
        self.embedding = VocabParallelEmbedding(
            *table, padding_idx=config.pad_token_id, init_std=std, **placement
        )
        checks.check_flags(interleave=interleave)
        checks.check_number("z_loss", z_loss, 0)
        self.z_loss = z_loss
        kind = _InterleavedDecoderLayer if interleave else DecoderLayer
        self.layers = nn.ModuleList(
            kind(config, index, options, linear, mlp) for index in range(config.num_hidden_layers)
        )
        self._schedule = Schedule(beside=self) if interleave else None
        if interleave:
            for layer in self.layers:
                layer.schedule = self._schedule  # type: ignore[assignment]
        self.norm = add_norm(config, True, options)
        self.head = None if config.tie_word_embeddings else Head(*table, init_std=std, **placement)
        if stage is not None:
            keep_own_parts(self, options, device)
            self.register_forward_pre_hook(before_stage, with_kwargs=True)
            self.register_forward_hook(after_stage, with_kwargs=True)
        context_parallel(self, cp_group)

    def reset_parameters(self) -> None:
        with seeded_as_whole(self):
            super().reset_parameters()

    def use_main_grad_for_vocabulary(self) -> None:
        """Add the embedding's and the head's gradients into `weight.main_grad` as well.

        `main_grad=True` is for the layers' linears, and leaves these two their `grad`.
        """
        if self._group.mesh is not None:
            raise ValueError("use_main_grad_for_vocabulary needs a process group, and not a mesh")
        for module in (self, self.embedding, self.head):
            if module is not None:
                module._sharding.main_grad = True

    def _head_options(self, weight: Tensor) -> HeadOptions:
        """Return the options that the loss and the log-probabilities share."""
        if self._sharding.main_grad:
            check_main_grad(self, weight)
        return HeadOptions(
            group=self._group,
            sequence_parallel=self.sequence_parallel,
            seq_dim=self.seq_dim,
            vocab_size=self._built_from.vocab_size,
            ignore_index=IGNORE_INDEX,
            backend=self.backend,
            main_grad=weight.__dict__["main_grad"] if self._sharding.main_grad else None,
            labels_are_checked=True,
        )

    def _is_tied(self) -> bool:
        return self.head is None and (self.stage is None or self.stage.is_last)

    def _refuse_stage(self, method: str, unless: bool = False) -> None:
        if self.stage is not None and not unless:
            raise ValueError(
                f"{method} needs the whole model, and this is stage {self.stage.index}"
            )

    def _device(self) -> torch.device:
        weight = getattr(self.embedding, "weight", None)  # a wrapper may have none
        return (next(self.parameters()) if weight is None else weight).device

    def _prepare(
        self,
        input_ids: Tensor,
        labels: Tensor | None,
        num_items_in_batch: int | Tensor | None,
        read_out: ReadOut | None,
        tokens: TokenOptions,
        experts: Experts | None,
        balancing_mask: Tensor | None,
    ) -> tuple[Batch, list[checks.IdRangeCheck]]:
        """Return the batch, and the checks of its values, which wait for the GPU to finish."""
        check_ids(input_ids, labels, self._device())
        check_balancing(self)
        guard_forward(self)
        for group in (self._group, self._sharding.cp):
            check_replicated("input_ids", input_ids, group)
            if labels is not None:
                check_replicated("labels", labels, group)
            if isinstance(balancing_mask, Tensor):
                check_replicated("balancing_mask", balancing_mask, group)
        if isinstance(self.embedding, FSDPModule) and self._is_tied():
            raise ValueError("with tie_word_embeddings, leave the embedding to the root FSDP2 unit")
        batch = Batch(
            input_ids,
            labels,
            num_items_in_batch,
            read_out,
            tokens,
            windows=self._windows,
            multiple=self._group.size if self.sequence_parallel else 1,
            seq_dim=self.seq_dim,
            cp=self._sharding.cp,
            experts=None if experts is None else experts_by_layer(self, experts, input_ids),
            balancing_mask=balancing_mask,
        )
        id_checks = []
        if is_plain(self.embedding, VocabParallelEmbedding):  # any other checks its own input
            size = self.embedding.num_embeddings
            id_checks.append(checks.IdRangeCheck("input_ids", input_ids, size))
        if labels is not None:
            size = self._built_from.vocab_size
            id_checks.append(checks.IdRangeCheck("labels", labels, size, IGNORE_INDEX))
        return batch, id_checks

    def prepare(
        self,
        input_ids: Tensor,
        *,
        labels: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        read_out: ReadOut | None = None,
        experts: Experts | None = None,
        balancing_mask: Tensor | None = None,
        **tokens: Unpack[TokenOptions],
    ) -> Batch:
        """Check the arguments of `forward`, and return the `batch` that its three parts take."""
        check_options(self, tokens, TokenOptions)
        if isinstance(self, FSDPModule):
            raise ValueError(
                "FSDP2 gathers a unit's weights only when it is called, so the parts of this model "
                "cannot be called alone: call them in the forward of a module that owns the model, "
                "and make that module the unit"
            )
        batch, id_checks = self._prepare(
            input_ids, labels, num_items_in_batch, read_out, tokens, experts, balancing_mask
        )
        for check in id_checks:
            check.finish()
        return batch

    def embed(self, batch: Batch) -> Tensor:
        """Return the embeddings of this rank's tokens."""
        embedding, config = self.embedding, self._built_from
        self._refuse_stage("embed", unless=embedding is not None)
        if is_plain(embedding, VocabParallelEmbedding):  # whose own check would wait for the GPU
            x = embedding.look_up(batch.input_ids.clamp(0, embedding.num_embeddings - 1))
        else:
            x = embedding(batch.input_ids)
        if config.scale_embeddings:
            x = x * x.new_full((), config.hidden_size**0.5)  # rounded first, as Gemma was trained
        return x

    def run_layers(
        self, x: Tensor, residual: Tensor | None, batch: Batch, *, layers: slice = slice(None)
    ) -> tuple[Tensor, Any]:
        """Run this rank's tokens through all layers, or some, and return `(x, residual)`."""
        if not isinstance(layers, slice):
            raise TypeError(f"layers must be a slice, got {type(layers).__name__}")
        calls = list(zip(self.layers, batch.layouts, batch.experts, strict=True))[layers]
        with recording(self, batch, layers) if self._is_sparse else nullcontext():
            if self._schedule is not None:
                return run_interleaved(self._schedule, call_layer, calls, x, residual)
            for layer, layout, experts in calls:
                x, residual = call_layer(layer, x, residual, layout, experts)
        return x, residual

    def read_out(self, x: Tensor, residual: Tensor | None, batch: Batch) -> LlamaOutput:
        """Run the last norm and the head, and return what `forward` does."""
        self._refuse_stage("read_out", unless=self.stage is not None and self.stage.is_last)
        return self._run_head(self.norm(x, residual)[0], batch)

    def _run_stage(self, batch: Batch, hidden: Tensor | None, id_checks: list[Any]) -> Any:
        """Return the residual stream or, on the last stage, the logits or the loss as `[1]`."""
        assert self.stage is not None
        is_first = self.stage.is_first
        inputs = (self.embed(batch), None) if is_first else as_layer_inputs(self, hidden, batch)
        y, h = self.norm(*self.run_layers(*inputs, batch))
        for check in id_checks:
            check.finish()
        if not self.stage.is_last:
            return h
        del inputs, h  # before the head's peak
        loss, logits = self._run_head(y, batch)
        # A schedule concatenates its outputs, and detaches them in place, which a view forbids.
        return logits if loss is None else loss.reshape(1).clone()

    def _run_head(self, y: Tensor, batch: Batch) -> LlamaOutput:
        def head(y: Tensor, weight: Tensor) -> Tensor:
            if batch.read_out is not None:
                return batch.read_out(y, weight, batch.targets)
            if batch.targets is None:
                return self._whole_logits(y, weight)
            reduction: Any = "mean" if batch.divisor is None else "sum"
            options, z_loss = self._head_options(weight), self.z_loss if self.training else 0.0
            return loss_of_head(y, weight, batch.targets, options, reduction, z_loss=z_loss)

        result = head(y, self.embedding.weight) if self.head is None else self.head(y, head)
        if batch.targets is None or batch.read_out is not None:
            result = gather_context(result, self._sharding.cp, seq_dim=self.seq_dim)
            logits = result if self.seq_dim else result.transpose(0, 1)
            return LlamaOutput(None, logits[:, : batch.length].contiguous())
        result = sum_over_stripes(result, self._sharding.cp)
        loss = result if batch.divisor is None else result / batch.divisor
        return LlamaOutput(with_balancing_loss(self, loss, batch), None)

    def _whole_logits(self, y: Tensor, weight: Tensor) -> Tensor:
        group, size = self._group, self._built_from.vocab_size
        if self.sequence_parallel:
            y = gather_sequence(y, group, grad="sum", seq_dim=self.seq_dim)
        else:
            y = copy_to_group(y, group)
        logits = F.linear(y, to_local(weight))
        if group.size == 1:
            return logits
        logits = F.pad(logits, (0, -(-size // group.size) - logits.shape[2]))
        return collective(logits, group, 2, "gather", "slice")[..., :size]

    def forward(
        self,
        input_ids: Tensor,
        *,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        max_length_q: int | None = None,
        max_length_k: int | None = None,
        read_out: ReadOut | None = None,
        experts: Experts | None = None,
        balancing_mask: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> LlamaOutput:
        """Return the loss if `labels` are given, and else the logits.

        All tensors are `[batch, length]`, and the same on every rank.

        Args:
            labels: not shifted. -100 is ignored, and so is the first label of a packed document.
            attention_mask: 0 for padding.
            position_ids: positions that restart mark packed documents.
            num_items_in_batch: divide the summed loss by this in place of this batch's count of
                targets. With the count over all micro-batches, their losses add up to one batch's.
                A balancing loss then counts by this batch's share of them.
            cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k: the documents, as the
                flattening collator of transformers gives them. See `TokenLayout`.
            read_out: takes the head's place, and its result that of the logits. `log_probs` and
                `hidden_states` come this way, so that FSDP2 and hooks see them as a call. Its
                targets are -100 unless the token and the next are real, and of one document.
            experts: a `[batch, length, top_k]` for each sparse layer, in place of its router's
                choice. `record_routing` gives them, as `chosen_experts()`.
            balancing_mask: 0 for tokens that the balancing loss and the experts' counts leave out,
                by default `attention_mask`. It is for padding that attention need not know of.
            hidden: for a stage after the first, the output of the one before. A stage returns one
                tensor, as torch's schedules need, and no `LlamaOutput`.
        """
        if hidden is not None and (self.stage is None or self.stage.is_first):
            raise ValueError("hidden is for a pipeline's stages after the first")
        tokens: TokenOptions = {
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "cu_seq_lens_q": cu_seq_lens_q,
            "cu_seq_lens_k": cu_seq_lens_k,
            "max_length_q": max_length_q,
            "max_length_k": max_length_k,
        }
        batch, id_checks = self._prepare(
            input_ids, labels, num_items_in_batch, read_out, tokens, experts, balancing_mask
        )
        if self.stage is not None:
            return self._run_stage(batch, hidden, id_checks)
        # Unlike a call of `self.read_out`, this frees x and the residual before the head's peak.
        y = self.norm(*self.run_layers(self.embed(batch), None, batch))[0]
        for check in id_checks:  # only now, when the GPU has the layers to work on
            check.finish()
        return self._run_head(y, batch)

    def hidden_states(
        self, input_ids: Tensor, *, experts: Experts | None = None, **tokens: Unpack[TokenOptions]
    ) -> Tensor:
        """Return the last norm's `[batch, length, hidden]`, whole on every rank.

        The keywords are those of `forward`. Every rank must compute the same loss from the result.
        """
        self._refuse_stage("hidden_states")
        check_options(self, tokens, TokenOptions)

        def read_out(y: Tensor, _weight: Tensor, _targets: Tensor | None) -> Tensor:
            if not self.sequence_parallel:
                return y
            return gather_sequence(y, self._group, grad="slice", seq_dim=self.seq_dim)

        return through_ddp(self)(input_ids, read_out=read_out, experts=experts, **tokens).logits

    def log_probs(
        self,
        input_ids: Tensor,
        *,
        temperature: float = 1.0,
        labels: Tensor | None = None,
        experts: Experts | None = None,
        **tokens: Unpack[TokenOptions],
    ) -> tuple[Tensor, Tensor]:
        """Return each next token's log-probability, and the entropy there: `[batch, length - 1]`.

        Both are whole on every rank, which must all compute the same loss from them. They are 0
        where the token or the next one is padding, where the next one starts a packed document, and
        where the next of the `labels` is -100. Those are not shifted, and are by default the ids.
        """
        check_options(self, tokens, TokenOptions)
        check_temperature(temperature)
        self._refuse_stage("log_probs")
        labels = input_ids if labels is None else labels

        def read_out(y: Tensor, weight: Tensor, targets: Tensor | None) -> Tensor:
            assert targets is not None
            options = self._head_options(weight)
            return torch.stack(log_probs_of_head(y, weight, targets, options, temperature), -1)

        call = through_ddp(self)
        both = call(input_ids, labels=labels, read_out=read_out, experts=experts, **tokens).logits
        return both[:, :-1, 0].contiguous(), both[:, :-1, 1].contiguous()
