"""A batch of token ids, checked and arranged as the parts of the decoder take it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.context.layout import StripeLayout
from tpnorm.context.stripes import own_stripe
from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.layers.routing import Routing
from tpnorm.layers.sublayer import TokenOptions
from tpnorm.ops import checks
from tpnorm.ops.token_layout import TokenLayout, check_boundaries, check_tokens
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group
from tpnorm.parallel.guard import checked_ids
from tpnorm.torch_internals import assert_on_device

# A function of the last norm's output for this rank's tokens, the head's weight, and the targets.
# It returns something for every token, whole, with the tokens arranged as the targets are.
ReadOut = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Batch:
    """What every part of the decoder needs to know of one batch. It is whole on every rank.

    Rows are padded at their end, where causal attention and the dropout masks ignore it, to a
    length that the ranks divide. It is no tuple or dataclass, so that FSDP2 casts nothing in it.

    Args:
        input_ids, labels, num_items_in_batch, read_out, tokens, balancing_mask: as `Llama` takes
            them.
        windows: each layer's sliding window.
        multiple: what the length is padded to a multiple of.
        seq_dim: where `input_ids` and `targets` get their sequence.
        cp: the ranks that split the rows. The ids, targets and layouts are this rank's stripe's.
        experts: for each layer, None or the `[batch, length, top_k]` that it is to replay.

    Attributes:
        routings: what the routers have done for the balancing loss, by the slice of layers.
        length: that of the rows before padding.
        layouts: each layer's `TokenLayout`, or None where it needs none.
        targets: each token's next label, or -100 where that starts another document. With a
            `read_out`, it is also -100 where either token is padding. None without labels.
        divisor: what the summed loss is divided by, or None for its mean.
    """

    def __init__(
        self,
        input_ids: Tensor,
        labels: Tensor | None,
        num_items_in_batch: int | Tensor | None,
        read_out: ReadOut | None,
        tokens: TokenOptions,
        *,
        windows: Sequence[int | None],
        multiple: int,
        seq_dim: int,
        cp: Group,
        experts: Sequence[Tensor | None] | None = None,
        balancing_mask: Tensor | None = None,
    ) -> None:
        multiple *= cp.size

        def arranged(values: Tensor, fill: int) -> Tensor:
            values = pad_end(values, 1, multiple, fill)
            values = values if cp.size == 1 else own_stripe(values, cp, 1)
            return values if seq_dim else values.transpose(0, 1).contiguous()

        self.length, self.divisor = input_ids.shape[1], _divisor(num_items_in_batch)
        self.read_out, for_loss = read_out, read_out is None
        targets = None if labels is None else F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        uses_padding: Tensor | bool = targets is None  # logits show every output
        if targets is not None and for_loss and tokens.get("attention_mask") is not None:
            uses_padding = targets != IGNORE_INDEX
        self.layouts = _layouts(input_ids, uses_padding, tokens, windows, multiple)
        if targets is not None and self.layouts and self.layouts[0] is not None:
            targets = _within_documents(targets, self.layouts[0], skips_padding=not for_loss)
        if balancing_mask is not None:
            self.layouts = _for_routers(self.layouts, balancing_mask, input_ids, multiple)
        if cp.size > 1:
            if torch.compiler.is_compiling():
                input_ids = checked_ids(input_ids, cp.name, cp.argument)
            self.layouts = _of_stripe(self.layouts, input_ids, cp)
            if targets is not None and self.divisor is None:  # the mean is over the whole rows
                self.divisor = (targets != IGNORE_INDEX).sum().clamp(min=1)
        self.input_ids = arranged(input_ids, 0)
        self.experts = [
            e if e is None else arranged(e, 0) for e in experts or [None] * len(windows)
        ]
        self.routings: dict[tuple[int | None, ...], Routing] = {}
        self.targets = None if targets is None else arranged(targets, IGNORE_INDEX)


def check_ids(input_ids: Tensor, labels: Tensor | None, device: torch.device) -> None:
    """Check the dtypes, shapes and devices of the ids, but not their values."""
    checks.check_ids("input_ids", input_ids, device)
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(
            f"input_ids must be [batch, length] and not empty, got {tuple(input_ids.shape)}"
        )
    if labels is not None:
        checks.check_ids("labels", labels, device)
        if labels.shape != input_ids.shape:
            raise ValueError(
                f"labels must have the shape of input_ids, {tuple(input_ids.shape)}, "
                f"got {tuple(labels.shape)}"
            )


def _divisor(num_items_in_batch: int | Tensor | None) -> int | Tensor | None:
    """Return the count, but 1 in place of 0, since no targets have a summed loss of 0."""
    if num_items_in_batch is None:
        return None
    if not isinstance(num_items_in_batch, Tensor):
        checks.check_integer("num_items_in_batch", num_items_in_batch, 0)
        return max(num_items_in_batch, 1)
    checks.check_ids("num_items_in_batch", num_items_in_batch, num_items_in_batch.device)
    if num_items_in_batch.numel() != 1:
        raise ValueError(
            f"num_items_in_batch must be one number, got {tuple(num_items_in_batch.shape)}"
        )
    count = num_items_in_batch.reshape(())
    assert_on_device(count >= 0, "num_items_in_batch must be at least 0")
    return count.clamp(min=1)


def _within_documents(targets: Tensor, layout: TokenLayout, skips_padding: bool) -> Tensor:
    """Ignore each target that starts a document, and with `skips_padding` any beside padding."""
    length = targets.shape[1]
    starts, real = layout.document_starts(), layout.real_tokens()
    if starts is not None:
        targets = targets.masked_fill(F.pad(starts[:, 1:length], (0, 1)), IGNORE_INDEX)
    if real is not None and skips_padding:
        both_real = real[:, : length - 1] & real[:, 1:length]
        targets = targets.masked_fill(F.pad(~both_real, (0, 1)), IGNORE_INDEX)
    return targets


def _for_routers(
    layouts: list[TokenLayout | None], mask: Tensor, input_ids: Tensor, multiple: int
) -> list[TokenLayout | None]:
    """Return the layouts with `mask` as their real tokens. Layers that shared one still do."""
    shape, device = input_ids.shape, input_ids.device
    if not isinstance(mask, Tensor) or (mask.shape, mask.device) != (shape, device):
        raise ValueError(f"balancing_mask must be a tensor of shape {tuple(shape)} on {device}")
    real = pad_end(mask != 0, 1, multiple, False)
    masked = {
        layout: (layout or TokenLayout(*real.shape, device=device)).with_real_tokens(real)
        for layout in dict.fromkeys(layouts)
    }
    return [masked[layout] for layout in layouts]


def _of_stripe(
    layouts: list[TokenLayout | None], input_ids: Tensor, cp: Group
) -> list[TokenLayout | None]:
    """Return each layout as this rank of `cp` sees it. Layers that shared one still do."""
    (batch, length), device = input_ids.shape, input_ids.device
    stripes = {
        layout: StripeLayout(layout or TokenLayout(batch, length, device=device), cp, device)
        for layout in dict.fromkeys(layouts)
    }
    return [stripes[layout] for layout in layouts]


def _layouts(
    input_ids: Tensor,
    uses_padding: Tensor | bool,
    tokens: TokenOptions,
    windows: Sequence[int | None],
    multiple: int,
) -> list[TokenLayout | None]:
    """Return each layer's layout, for the padded length. Layers with one window share theirs.

    `uses_padding` says where the result would depend on the output of a padding token.
    """
    (batch, length), device = input_ids.shape, input_ids.device
    padding = -length % multiple
    real, positions = check_tokens(
        tokens.get("attention_mask"), tokens.get("position_ids"), batch, length, device
    )
    boundaries = tokens.get("cu_seq_lens_q")
    companions = tokens.get("cu_seq_lens_k"), tokens.get("max_length_q"), tokens.get("max_length_k")
    check_boundaries(boundaries, *companions, device)
    used = None
    if real is not None:
        used = pad_end(real | uses_padding, 1, multiple, False)
        real = pad_end(real, 1, multiple, True)
    if positions is not None and padding:  # it goes on counting, and so starts no document
        steps = torch.arange(1, padding + 1, device=device)
        positions = torch.cat([positions, positions.amax(1, keepdim=True) + steps], 1)
    if boundaries is not None and padding:
        boundaries = boundaries + boundaries // length * padding

    described = real is not None or positions is not None or boundaries is not None
    by_window: dict[int | None, TokenLayout | None] = {}
    for window in dict.fromkeys(windows):
        by_window[window] = None
        if described or padding or window is not None:
            by_window[window] = TokenLayout(
                batch,
                length + padding,
                attention_mask=real,
                position_ids=positions,
                cu_seq_lens_q=boundaries,
                used_outputs=used,
                sliding_window=window,
                unpadded_length=length,
                device=device,
            )
    return [by_window[window] for window in windows]
