"""Which tokens attend to which: padding, packed documents and sliding windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpnorm.ops import checks


class TokenLayout:
    """A checked `attention_mask` and `position_ids`, both `[batch, length]`, and their mask.

    A model builds one for all its layers, which then share one mask. It is no tuple or dataclass,
    so that FSDP2 does not cast what is in it.
    """

    def __init__(self, real: Tensor | None, positions: Tensor | None) -> None:
        self.real, self.positions = real, positions
        self.documents = None if positions is None else _documents(positions, real)
        self.bias: Tensor | None = None

    def drop_idle_masks(self) -> None:
        """Leave out what masks nothing, so that attention can take its fastest kernel."""
        if self.real is not None and checks.can_read(self.real) and self.real.all():
            self.real = None
        documents = self.documents
        if documents is not None and checks.can_read(documents) and not documents.any():
            self.documents = None

    def build_bias(self, causal: bool, dtype: torch.dtype, band: Tensor | None = None) -> None:
        """Set `bias` to `[batch or 1, 1, length, length]` scores to add, if anything is masked.

        `band` is `[length, length]`, and false for the pairs of tokens that are too far apart.
        """
        known = self.documents if self.real is None else self.real
        if known is None and band is not None:
            known = band[:1]
        if known is None:
            return
        batch, length = known.shape
        index = torch.arange(length, device=known.device)
        allowed = (index[:, None] >= index) | (not causal)
        if band is not None:
            allowed = allowed & band
        if self.real is not None:
            allowed = allowed & self.real[:, None, :]
        if self.documents is not None:
            allowed = allowed & (self.documents[:, :, None] == self.documents[:, None, :])
        # A token with nothing to attend to takes itself, or its softmax would be NaN.
        allowed = allowed | ((index[:, None] == index) & ~allowed.any(-1, keepdim=True))
        bias = torch.zeros((batch, length, length), dtype=dtype, device=known.device)
        self.bias = bias.masked_fill_(~allowed, float("-inf"))[:, None]


def layer_layouts(
    tokens: TokenLayout | None, windows: Sequence[int | None], length: int, x: Tensor
) -> list[TokenLayout | None]:
    """Each causal layer's layout, with its mask built for the activations `x`.

    Layers with the same window share a mask. A window that covers `length` masks nothing.
    """
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    windows = [None if window is None or window >= length else window for window in windows]
    layouts = {}
    for window in dict.fromkeys(windows):
        layout, band = tokens, None
        if window is not None:
            layout, index = TokenLayout(None, None), torch.arange(length, device=x.device)
            band = index > index[:, None] - window
            if tokens is not None:
                layout.real, layout.positions = tokens.real, tokens.positions
                layout.documents = tokens.documents
        if layout is not None:
            layout.build_bias(True, dtype, band)
        layouts[window] = layout
    return [layouts[window] for window in windows]


def _documents(positions: Tensor, real: Tensor | None) -> Tensor:
    """Number the documents: one starts where a real token's position fails to rise."""
    previous = positions[:, :-1]
    restarts = positions[:, 1:] <= previous
    if real is not None:
        index = torch.arange(positions.shape[1], device=positions.device)
        last_real = torch.where(real, index, -1).cummax(1).values[:, :-1]
        previous = positions.gather(1, last_real.clamp(min=0))
        restarts = (positions[:, 1:] <= previous) & real[:, 1:] & (last_real >= 0)
    return torch.nn.functional.pad(restarts.cumsum(1), (1, 0))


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


def check_tokens(
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    batch: int,
    length: int,
    device: torch.device,
) -> tuple[Tensor | None, Tensor | None]:
    """The two as contiguous `[batch, length]` tensors, boolean and int64."""
    real = positions = None
    if attention_mask is not None:
        mask = _per_token("attention_mask", attention_mask, batch, length, device)
        real = mask != 0
        if mask.dtype is not torch.bool and checks.can_read(mask) and (real & (mask != 1)).any():
            raise ValueError("attention_mask must be 1 for tokens and 0 for padding, nothing else")
    if position_ids is not None:
        positions = _per_token("position_ids", position_ids, batch, length, device)
        checks.check_ids("position_ids", positions, device)
        positions = positions.long().contiguous()
    return real, positions
