"""The `TokenLayout` of one rank's stripe, whose queries attend to the keys of the whole row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.context.stripes import own_stripe
from tpnorm.kernels.spec import Spans
from tpnorm.ops.attention.spans import find_spans
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group


class StripeLayout(TokenLayout):
    """This rank's view of the layout `whole`.

    The lengths, the positions and the padding are the stripe's, so RoPE and a router need not know
    of the group. `spans` is as `spans_of_stripe` gives it.
    """

    def __init__(self, whole: TokenLayout, cp: Group, device: torch.device) -> None:
        length = -(-whole.length // cp.size)
        super().__init__(whole.batch, length, causal=whole.causal, device=device)
        self.whole, self.cp, self.sliding_window = whole, cp, whole.sliding_window
        self.unpadded_length = (whole.unpadded_length - cp.rank + cp.size - 1) // cp.size
        if (real := whole.real_tokens()) is not None:
            self._masks = self._masks._replace(real=own_stripe(pad_end(real, 1, cp.size), cp, 1))
        positions = whole.positions
        if positions is None:
            positions = torch.arange(whole.length, device=device).expand(whole.batch, -1)
        self.positions = own_stripe(pad_end(positions, 1, cp.size), cp, 1)

        spans = whole.spans
        if spans is None and not whole.causal and whole.length % cp.size:  # it hides the filling
            spans = unmasked_spans(whole.batch, whole.length, whole.causal, device)
        self.spans = None if spans is None else spans_of_stripe(spans, cp.rank, cp.size)

    def ends_in_filling(self) -> bool:
        """Whether this stripe's last token lies beyond the row, and only makes stripes equal."""
        return (self.length - 1) * self.cp.size + self.cp.rank >= self.whole.length

    def with_window(self, sliding_window: int | None, device: torch.device) -> TokenLayout:
        whole = self.whole.with_window(sliding_window, device)
        return self if whole is self.whole else StripeLayout(whole, self.cp, device)

    def largest_position(self) -> Tensor | int:
        return self.whole.largest_position()


def unmasked_spans(batch: int, length: int, causal: bool, device: torch.device) -> Tensor:
    """Return the spans of rows that are each one document, with no padding and no window."""
    starts = torch.zeros(batch, length, dtype=torch.bool, device=device)
    return torch.stack(list(find_spans(starts, None, None, causal, None)), 1).int()


def spans_of_stripe(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """Turn the spans of whole rows into those for one stripe's queries and all keys.

    The varlen kernel takes fewer queries than keys to be the row's last tokens, and knows their
    places by their spans alone. So the stripe's queries are renumbered as the last, in order.
    """
    batch, _, length = whole.shape
    queries = -(-length // ranks)
    if length % ranks:  # each token that fills a stripe attends to itself alone
        index = torch.arange(length, queries * ranks, dtype=whole.dtype, device=whole.device)
        alone = Spans(index, index + 1, index, torch.ones_like(index), index, index + 1)
        whole = torch.cat([whole, torch.stack(list(alone)).expand(batch, -1, -1)], 2)
    spans, skipped = Spans(*whole.unbind(1)), queries * (ranks - 1)

    def of_own_queries(keys: Tensor) -> Tensor:
        return F.pad(keys[:, rank::ranks], (skipped, 0))

    def next_own_query(query: Tensor) -> Tensor:
        return (query - rank + ranks - 1) // ranks + skipped

    own = Spans(
        first_key=of_own_queries(spans.first_key),
        end_key=of_own_queries(spans.end_key),
        unbroken_from=of_own_queries(spans.unbroken_from),
        is_real=spans.is_real,
        first_query=next_own_query(spans.first_query),
        end_query=next_own_query(spans.end_query),
    )
    return torch.stack(list(own), 1)
