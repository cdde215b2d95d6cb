"""The kernels behind `scaled_dot_product_attention`, which unlike it give the log-sum-exp."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend


class SdpaKernel(NamedTuple):
    """One fused kernel, without autograd or dropout. Tensors are `[batch, heads, tokens, ...]`."""

    name: str  # the end of its operator's name

    @staticmethod
    def chosen_for(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> "SdpaKernel | None":
        """Return the kernel that SDPA would train with, if it is cuDNN's or FlashAttention."""
        with torch.enable_grad():  # some sizes have a forward but no backward
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            grouped = q.shape[1] != k.shape[1]
            choice = torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=grouped)
        if choice == SDPBackend.CUDNN_ATTENTION.value:
            return SdpaKernel("cudnn_attention")
        if choice == SDPBackend.FLASH_ATTENTION.value and q.is_cpu:
            return SdpaKernel("flash_attention_for_cpu")
        if choice == SDPBackend.FLASH_ATTENTION.value and q.shape[3] % 8 == 0:  # or SDPA pads
            return SdpaKernel("flash_attention")
        return None

    def _run(self, suffix: str, q: Tensor, *arguments: Any, scale: float) -> Any:
        operator = getattr(torch.ops.aten, f"_scaled_dot_product_{self.name}{suffix}")
        with torch.autocast(q.device.type, enabled=False):
            return operator(q, *arguments, scale=scale)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and each query's log-sum-exp to base e."""
        no_bias_but_lse = (None, True) if self.name == "cudnn_attention" else ()
        out, lse, *_ = self._run("", q, k, v, *no_bias_but_lse, 0.0, causal, scale=scale)
        return out, lse.reshape(q.shape[:3])

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return dq, dk and dv. `out` and `lse` may be those over more keys than these."""
        lse, lengths = lse.contiguous(), (None, None, q.shape[2], k.shape[2])
        seeds = q.new_empty((), dtype=torch.int64), q.new_empty((), dtype=torch.int64)  # not read
        rest: tuple[Any, ...] = (lse, 0.0, causal)
        if self.name == "cudnn_attention":
            rest = (lse[..., None], *seeds, None, *lengths, 0.0, causal)
        elif self.name == "flash_attention":
            rest = (lse, *lengths, 0.0, causal, q.new_empty(2, dtype=torch.uint64), seeds[1])
        return self._run("_backward", dout, q, k, v, out, *rest, scale=scale)
