"""Which tokens attend to which: padding, packed documents and sliding windows."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.host_reads import can_read
from tpnorm.kernels.spec import Spans
from tpnorm.ops import checks
from tpnorm.ops.attention.spans import find_spans, last_marked
from tpnorm.torch_internals import assert_on_device

# How many times as fast SDPA is as varlen attention, for each pair of a query and a key.
_SDPA_SPEEDUP_ON_GPU = 1.35
_SDPA_SPEEDUP_ON_CPU = 4.0


class _TokenMasks(NamedTuple):
    """The `[batch, length]` masks from which the spans are found, or None where one is trivial."""

    starts: Tensor | None = None  # true at each document's first token
    real: Tensor | None = None  # false for padding
    used: Tensor | None = None  # false where nothing depends on the output
    may_read: bool = False  # the host may look at them to choose the kernel


class TokenLayout:
    """Where each token of a batch stands, and which others it attends to.

    Build one for a batch and give it to every `ParallelAttention` as `token_layout`, so that they
    share its checks and its work. It is a plain class, as FSDP2 would cast a dataclass's tensors.

    Args:
        batch, length: of the whole sequences. Attention leaves out any tokens beyond `length`.
        attention_mask: `[batch, length]`, 0 for padding.
        position_ids: `[batch, length]`. Positions that restart mark packed documents.
        cu_seq_lens_q: where the documents begin, and then where the last one ends, counting along
            the rows one after the other. Without `position_ids`, each counts from 0.
        cu_seq_lens_k, max_length_q, max_length_k: its companions from transformers' collator. The
            first must equal it, and the other two are not needed.
        used_outputs: `[batch, length]`, 0 where nothing depends on a token's output. Attention may
            give other finite values there, so that padding on the right needs no mask.
        causal: as in the layers that take this layout.
        sliding_window: how many tokens each one attends to, itself included. It needs `causal`.
            Layers with a narrower window of their own may share this layout, and keep theirs.
        unpadded_length: the length before any tokens were appended to fill the shards. LongRoPE,
            which switches on the batch's largest position, leaves out the positions of those.
        device: of the activations; by default that of the tensors.
    """

    def __init__(
        self,
        batch: int,
        length: int,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        max_length_q: int | None = None,
        max_length_k: int | None = None,
        used_outputs: Tensor | None = None,
        causal: bool = True,
        sliding_window: int | None = None,
        unpadded_length: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        checks.check_integer("batch", batch, 0)
        checks.check_integer("length", length, 0)
        checks.check_flags(causal=causal)
        check_window(sliding_window, causal)
        if sliding_window is not None and sliding_window >= length:
            sliding_window = None
        if unpadded_length is not None:
            checks.check_integer("unpadded_length", unpadded_length, 0)
            if unpadded_length > length:
                raise ValueError(f"unpadded_length={unpadded_length} is more than length={length}")
        for given in (attention_mask, position_ids, cu_seq_lens_q):
            if device is None and isinstance(given, Tensor):
                device = given.device
        device = torch.empty(0, device=device).device
        self.batch, self.length, self.causal = batch, length, causal
        self.sliding_window = sliding_window
        self.unpadded_length = length if unpadded_length is None else unpadded_length
        self.spans: Tensor | None = None  # [batch, field of Spans, length]; None if SDPA does all
        self.unmasked_queries = 0  # with spans, how many of each row's first queries go to SDPA

        real, self.positions = check_tokens(attention_mask, position_ids, batch, length, device)
        check_boundaries(cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, device)
        used = None
        if used_outputs is not None:
            used = _per_token("used_outputs", used_outputs, batch, length, device) != 0
        starts = None
        if self.positions is not None and batch and length:
            starts = _restarts(self.positions, real)
        if cu_seq_lens_q is not None and batch and length:
            starts = _starts_at(cu_seq_lens_q, starts, batch, length)
            if self.positions is None:
                self.positions = torch.arange(length, device=device) - last_marked(starts)
            if batch == 1 and not torch.compiler.is_compiling() and len(cu_seq_lens_q) == 2:
                starts = None
        may_read = cu_seq_lens_q is None and (starts is not None or real is not None)
        self._masks = _TokenMasks(starts, real, used, may_read)
        self._batch_positions = self.positions  # `of_rows` leaves these whole, for LongRoPE
        self._narrowed: dict[tuple[int, torch.device], TokenLayout] = {}
        self._made_in_capture = _is_capturing(device)
        self._find_spans(device)

    @property
    def device(self) -> torch.device | None:
        """The device of this layout's tensors, or None if it has none."""
        for tensor in (self.spans, self.positions, self._masks.real, self._masks.used):
            if tensor is not None:
                return tensor.device
        return None

    def _find_spans(self, device: torch.device) -> None:
        starts, real, used, may_read = self._masks
        self.spans, self.unmasked_queries = None, 0
        if not self.batch or not self.length:
            return
        if starts is None and real is None and self.sliding_window is None:
            return
        if starts is None:
            starts = torch.zeros(self.batch, self.length, dtype=torch.bool, device=device)
        spans = find_spans(starts, real, used, self.causal, self.sliding_window)
        if may_read and can_read(starts):
            self.unmasked_queries = _queries_for_sdpa(spans, used, self.causal)
        if self.unmasked_queries < self.length:
            self.spans = torch.stack(list(spans), 1).int()

    def with_window(self, sliding_window: int | None, device: torch.device) -> "TokenLayout":
        """Return the layout for a layer with this window. Layers that are alike share the work."""
        window = sliding_window
        widest = self.length if self.sliding_window is None else self.sliding_window
        if window is None or window >= widest:
            return self
        if torch.compiler.is_compiling():
            return self._narrow(window, device)
        if (window, device) in self._narrowed:
            return self._narrowed[window, device]
        with torch.inference_mode(False):  # a later call may train
            narrowed = self._narrow(window, device)
        # A tensor computed in a CUDA graph's capture has no values outside that graph.
        if self._made_in_capture or not _is_capturing(device):
            self._narrowed[window, device] = narrowed
        return narrowed

    def _narrow(self, window: int, device: torch.device) -> "TokenLayout":
        narrowed = TokenLayout(
            self.batch, self.length, unpadded_length=self.unpadded_length, device=device
        )
        narrowed.sliding_window, narrowed._masks = window, self._masks
        narrowed.positions, narrowed._batch_positions = self.positions, self._batch_positions
        narrowed._find_spans(device)
        return narrowed

    def largest_position(self) -> Tensor | int:
        """Return the whole batch's largest position, without reading it from the device."""
        if self._batch_positions is None or not self.batch or not self.unpadded_length:
            return self.unpadded_length - 1
        return self._batch_positions[:, : self.unpadded_length].max()

    def document_starts(self) -> Tensor | None:
        """Return `[batch, length]`, true where a packed document starts, or None if none is packed.

        The first token of a row may be false, although a document starts there too.
        """
        return self._masks.starts

    def real_tokens(self) -> Tensor | None:
        """Return `[batch, length]`, false for padding, or None if there is no padding."""
        return self._masks.real

    def with_real_tokens(self, real: Tensor) -> "TokenLayout":
        """Return a copy with other `real_tokens` for a router to count, and the same spans."""
        changed = copy.copy(self)
        changed._masks = self._masks._replace(real=real)
        return changed

    def of_rows(self, rows: slice) -> "TokenLayout":
        """Return the layout of some `rows` of the batch. Call `with_window` before this."""
        part = copy.copy(self)
        part.batch = len(range(self.batch)[rows])
        part.spans = None if self.spans is None else self.spans[rows]
        part.positions = None if self.positions is None else self.positions[rows]
        starts, real, used = (None if marks is None else marks[rows] for marks in self._masks[:3])
        part._masks = _TokenMasks(starts, real, used, self._masks.may_read)
        return part


def _is_capturing(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return False
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _queries_for_sdpa(spans: Spans, used: Tensor | None, causal: bool) -> int:
    """Return how many leading queries need no mask in any row, or 0 if varlen alone costs less.

    SDPA has to run on the whole rows to give them. This function waits for the device.
    """
    batch, length = spans.end_key.shape
    index = torch.arange(length, device=spans.end_key.device)
    unmasked_end = index + 1 if causal else torch.full_like(index, length)
    masked = (spans.unbroken_from != 0) | (spans.end_key != unmasked_end)
    if used is not None and causal:
        masked &= index <= last_marked(used)[:, -1:]
    leading = masked.any(0).cumsum(0) == 0
    pairs = ((spans.end_key - spans.first_key) * leading).sum()
    count, spared_pairs = torch.stack([leading.sum(), pairs]).tolist()
    all_pairs = batch * length * ((length + 1) / 2 if causal else length)
    speedup = _SDPA_SPEEDUP_ON_GPU if index.is_cuda else _SDPA_SPEEDUP_ON_CPU
    return count if spared_pairs * speedup > all_pairs else 0


def _restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """Mark the real tokens whose position fails to rise, which start documents."""
    if real is None:
        return F.pad(positions[:, 1:] <= positions[:, :-1], (1, 0))
    last_real = last_marked(real)[:, :-1]
    previous = positions.gather(1, last_real.clamp(min=0))
    return F.pad((positions[:, 1:] <= previous) & real[:, 1:] & (last_real >= 0), (1, 0))


def _starts_at(boundaries: Tensor, restarts: Tensor | None, batch: int, length: int) -> Tensor:
    """Mark the first token of each document in `boundaries`, and of each row."""
    tokens = batch * length
    _require(
        (boundaries[0] == 0) & (boundaries[-1] == tokens) & (boundaries.diff() >= 0).all(),
        "cu_seq_lens_q must start at 0, never fall, and end at the number of tokens in the batch",
    )
    marks = torch.zeros(tokens + 1, dtype=torch.bool, device=boundaries.device)
    marks = marks.index_fill(0, boundaries.long().clamp(0, tokens), True)
    starts = F.pad(marks[:-1].view(batch, length)[:, 1:], (1, 0), value=True)
    if restarts is not None:
        _require(
            (starts | ~restarts).all(), "position_ids restart inside a document of cu_seq_lens_q"
        )
    return starts


def _require(condition: Tensor, message: str) -> None:
    """Raise `message` unless `condition` holds. A GPU asserts it, so the host need not wait."""
    if condition.is_cuda or not can_read(condition):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def _per_token(name: str, value: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    checks.check_tensor(name, value)
    if value.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(
            f"{name} must have shape [batch, whole sequence] = {(batch, length)}, "
            f"got {tuple(value.shape)}"
        )
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {device}")
    return value.expand(batch, length)


def check_window(sliding_window: int | None, causal: bool) -> None:
    if sliding_window is not None:
        checks.check_integer("sliding_window", sliding_window)
        if not causal:
            raise ValueError("sliding_window needs causal=True")


def check_tokens(
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    batch: int,
    length: int,
    device: torch.device,
) -> tuple[Tensor | None, Tensor | None]:
    """Check the mask and positions, and return them as contiguous bool and int64 tensors."""
    real = positions = None
    if attention_mask is not None:
        mask = _per_token("attention_mask", attention_mask, batch, length, device)
        real = (mask != 0).contiguous()
        if mask.dtype is not torch.bool:
            message = "attention_mask must be 1 for tokens and 0 for padding, nothing else"
            has_others = (real & (mask != 1)).any()
            if not can_read(mask):
                assert_on_device(~has_others, message)
            elif has_others:
                raise ValueError(message)
    if position_ids is not None:
        positions = _per_token("position_ids", position_ids, batch, length, device)
        checks.check_ids("position_ids", positions, device)
        positions = positions.long().contiguous()
    return real, positions


def check_boundaries(
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    max_length_q: int | None,
    max_length_k: int | None,
    device: torch.device,
) -> None:
    """Check the collator's arguments, but not the values of `cu_seq_lens_q` or of the maxima."""
    if cu_seq_lens_q is None:
        if cu_seq_lens_k is not None or max_length_q is not None or max_length_k is not None:
            raise ValueError("cu_seq_lens_k, max_length_q and max_length_k need cu_seq_lens_q")
        return
    checks.check_ids("cu_seq_lens_q", cu_seq_lens_q, device)
    if cu_seq_lens_q.dim() != 1 or len(cu_seq_lens_q) < 2:
        raise ValueError(
            f"cu_seq_lens_q must be a vector of two or more, got {tuple(cu_seq_lens_q.shape)}"
        )
    if cu_seq_lens_k is not None and cu_seq_lens_k is not cu_seq_lens_q:
        message = "cu_seq_lens_k must equal cu_seq_lens_q in self-attention"
        checks.check_ids("cu_seq_lens_k", cu_seq_lens_k, device)
        if cu_seq_lens_k.shape != cu_seq_lens_q.shape:
            raise ValueError(message)
        _require((cu_seq_lens_k == cu_seq_lens_q).all(), message)
