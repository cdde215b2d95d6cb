"""A mixture of experts."""

from typing import Any, Literal, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.context.layout import StripeLayout
from tpnorm.context.stripes import own_stripe
from tpnorm.fused.activation import Activation, Gate
from tpnorm.fused.experts.autograd import MixtureCall, mixture
from tpnorm.fused.experts.shared import SharedExpert, SharedWeights
from tpnorm.fused.matmul import Matmul, matmul_dtype
from tpnorm.kernels.spec import ExpertsSpec, GatedSpec, RouterSpec
from tpnorm.layers.base import ParallelModule, check_options
from tpnorm.layers.expert_weights import ExpertsDown, ExpertsGateUp, GateWeight
from tpnorm.layers.linear import (
    ColumnParallelLinear,
    LinearOptions,
    RowParallelLinear,
    placement_of,
)
from tpnorm.layers.mlp import SwiGLUMLP
from tpnorm.layers.routing import Recorded
from tpnorm.layers.sublayer import Sublayer, check_sequences
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend, uses_triton
from tpnorm.ops.experts.api import check_chosen
from tpnorm.ops.gated.api import check_clamp
from tpnorm.ops.token_layout import TokenLayout, check_tokens
from tpnorm.parallel.group import chunk_range
from tpnorm.parallel.guard import check_equal_shards, check_replicated, guard_forward
from tpnorm.parallel.parameters import operand
from tpnorm.parallel.pipelining import in_input_pass
from tpnorm.parallel.reduction import stand_ins
from tpnorm.torch_internals import FSDP_MARK, has_own_hooks


class MixtureOfExperts(Recorded, Sublayer, ParallelModule):
    """Sends each token to the `top_k` best of `num_experts` gated MLPs, and sums their outputs.

    `[s / tp, b, hidden]` in and out, with the collectives of a `SwiGLUMLP`. Each rank holds whole
    experts, and no token is dropped. `record_routing` gives the balancing loss.

    A call takes `attention_mask`, `length` or `token_layout` as attention does, only so that the
    balancing loss leaves out padding. `experts`, whole and `[s, b, top_k]`, takes the place of the
    router's choice. The router still weighs them.

    Args:
        normalize: scale each token's weights so that they add up to 1.
        scores: how the router's float32 logits become weights.
        shared_ffn_size: the width of one more expert, which every token goes through.
        shared_gate: multiply that one's output by `sigmoid(x @ shared_gate.weight.T)`.
        bias, activation, clamp, options: those of `SwiGLUMLP`. `fp8` leaves this layer as it is.
    """

    mixes_tokens = False
    token_keywords = ("attention_mask", "length", "token_layout", "experts")

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        num_experts: int,
        top_k: int,
        *,
        normalize: bool = True,
        scores: Literal["softmax", "sigmoid"] = "softmax",
        shared_ffn_size: int | None = None,
        shared_gate: bool = False,
        bias: bool = False,
        activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
        clamp: float | None = None,
        backend: Backend = None,
        **options: Unpack[LinearOptions],
    ) -> None:
        check_options(self, options, LinearOptions)
        super().__init__(*placement_of(options))
        sizes = {"hidden_size": hidden_size, "ffn_size": ffn_size, "num_experts": num_experts}
        for name, size in (sizes | {"top_k": top_k}).items():
            checks.check_integer(name, size)
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}")
        if scores not in ("softmax", "sigmoid"):
            raise ValueError(f"scores must be 'softmax' or 'sigmoid', got {scores!r}")
        if activation not in ("silu", "gelu", "gelu_tanh"):
            raise ValueError(
                f"activation must be 'silu', 'gelu' or 'gelu_tanh', got {activation!r}"
            )
        flags: Any = {name: options.get(name, False) for name in ("main_grad", "overlap", "fp8")}
        checks.check_flags(normalize=normalize, shared_gate=shared_gate, bias=bias, **flags)
        if (std := options.get("init_std")) is not None:
            checks.check_number("init_std", std, 0)
        if shared_ffn_size is not None:
            checks.check_integer("shared_ffn_size", shared_ffn_size)
        elif shared_gate:
            raise ValueError("shared_gate=True needs a shared expert: give shared_ffn_size")
        self.hidden_size, self.ffn_size = hidden_size, ffn_size
        self.num_experts, self.top_k = num_experts, top_k
        self.normalize, self.scores, self.activation = normalize, scores, activation
        self.clamp, self.backend = check_clamp(clamp), check_backend(backend)

        self.router = GateWeight(hidden_size, num_experts, options)
        self.gate_up = ExpertsGateUp((num_experts, 2 * ffn_size, hidden_size), bias, options)
        self.down = ExpertsDown((num_experts, hidden_size, ffn_size), bias, options)
        self.shared: Any = None
        if shared_ffn_size is not None:
            self.shared = SwiGLUMLP(
                hidden_size,
                shared_ffn_size,
                bias=bias,
                activation=activation,
                clamp=clamp,
                backend=backend,
                **(options | {"fp8": False}),
            )
            self.shared.down._sharding.reduce_grad = True  # its bias is added before the reduce
        self.shared_gate = GateWeight(hidden_size, 1, options) if shared_gate else None

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, scores={self.scores!r}, normalize={self.normalize}"

    def linears(self) -> tuple[Any, Any]:
        return self.gate_up, self.down

    def token_inputs(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        length: int | None = None,
        token_layout: TokenLayout | None = None,
        experts: Tensor | None = None,
    ) -> dict[str, Any]:
        shape = list(check_sequences(x, self.seq_dim)[:-1])
        if self.sequence_parallel:
            shape[self.seq_dim] *= self._group.size
        # With a `cp_group`, the keywords describe whole rows, unless a decoder has split them.
        cp, of_rows = self._sharding.cp, list(shape)
        splits = cp.size > 1 and not isinstance(token_layout, StripeLayout)
        of_rows[self.seq_dim] *= cp.size if splits else 1
        real = self._real_tokens(of_rows, x.device, attention_mask, length, token_layout)
        if splits and real is not None:
            real = own_stripe(real, cp, self.seq_dim)
        inputs: dict[str, Any] = {"real": real}
        if experts is not None:
            checks.check_ids("experts", experts, x.device)
            if list(experts.shape) != [*of_rows, self.top_k]:
                raise ValueError(
                    f"experts must have top_k numbers for every token of the whole group, "
                    f"{(*of_rows, self.top_k)}, got shape {tuple(experts.shape)}"
                )
            check_replicated("experts", experts, self._group)
            check_chosen("experts", experts, self.num_experts)
            inputs["experts"] = own_stripe(experts, cp, self.seq_dim) if splits else experts
        if (record := self._begin_record(shape, self.seq_dim, cp)) is not None:
            inputs |= {"record": record, "places": record.places(x.device)}
        return inputs

    def _real_tokens(
        self,
        shape: list[int],
        device: torch.device,
        attention_mask: Tensor | None,
        length: int | None,
        layout: TokenLayout | None,
    ) -> Tensor | None:
        """Return a mask of `shape` that is false for padding, or None if there is none."""
        whole, batch = shape[self.seq_dim], shape[1 - self.seq_dim] if len(shape) == 2 else 1
        if layout is None:
            length = whole if length is None else length
            checks.check_integer("length", length, 0)
            real, _ = check_tokens(attention_mask, None, batch, length, device)
        elif attention_mask is not None or length is not None:
            raise ValueError("give token_layout, or attention_mask and length")
        elif not isinstance(layout, TokenLayout):
            raise TypeError(f"token_layout must be a TokenLayout, got {type(layout).__name__}")
        elif layout.batch != batch:
            raise ValueError(f"token_layout is for batch={layout.batch}, but x has batch={batch}")
        else:
            real, length = layout.real_tokens(), layout.unpadded_length
        if length > whole:
            raise ValueError(f"length is {length}, but the whole sequence has {whole} tokens")
        if real is None and length == whole:
            return None
        if real is None:
            real = torch.ones((batch, length), dtype=torch.bool, device=device)
        real = F.pad(real[:, :length], (0, whole - length))
        return (real if self.seq_dim else real.t()).reshape(shape)

    def run_column(self, x: Activation, **inputs: Any) -> Activation:
        """Gather and route the tokens, and run all but the experts' second matmul."""
        real, experts = inputs.get("real"), inputs.get("experts")
        self._check_call(x)
        dtype = matmul_dtype(x.tensor, self.gate_up.weight)
        triton, group = uses_triton(x.tensor, self.backend), self._group
        router, router_dtype = self.router.operand()
        (gate_up, gate_up_weight), (down, down_weight) = (w.stack(dtype) for w in self.linears())
        shared, shared_weights = self._shared_expert(x, triton)
        gate_up_bias, down_bias = operand(self.gate_up.bias), operand(self.down.bias)
        trained = (router, gate_up_weight, gate_up_bias, down_weight, down_bias, *shared_weights)
        # One node has all gradients, so a pipeline's split backward finds them in its first pass.
        router, *tensors = [in_input_pass(tensor) for tensor in trained]
        first = chunk_range(self.num_experts, group.size, group.rank).start
        call = MixtureCall(
            matmul=Matmul(dtype),
            wire=self.gate_up._wire,
            recompute=x.recompute,
            router=RouterSpec(
                self.top_k, self.scores == "sigmoid", self.normalize, triton, self.seq_dim
            ),
            router_dtype=router_dtype,
            experts=ExpertsSpec(
                self.activation,
                triton,
                self.clamp,
                interleaved=False,
                first=first,
                experts=self.num_experts,
                distinct=experts is None,
            ),
            stacks=(gate_up, down),
            shared=shared,
            given=None if experts is None else experts.reshape(-1, self.top_k),
            real=None if real is None else real.reshape(-1),
            saves=checks.records_grad(x.tensor, router, *tensors),
            under_fsdp=FSDP_MARK in self.__dict__,
        )
        arguments = (x.tensor, router, None, call, *tensors, *x.sources)
        results = mixture(*arguments) if x.around is None else x.around(mixture, *arguments)
        partial, totals, chosen, *finish = results
        if "record" in inputs:
            inputs["record"].add(inputs["places"], totals, chosen)
        return Activation(partial, sources=(finish[0] if finish else None,))

    def inner(self, features: Any, layout: TokenLayout | None) -> Activation:
        """Return what `run_column` has given, since the activation is fused with the matmul."""
        return features

    def _check_call(self, x: Activation) -> None:
        """Refuse what this call cannot take, before any collective starts."""
        if x.tensor.shape[-1] != self.hidden_size:
            raise ValueError(
                f"x must end in {self.hidden_size} features, got {tuple(x.tensor.shape)}"
            )
        kinds: dict[str, Any] = {"router": GateWeight, "gate_up": ExpertsGateUp}
        kinds["down"] = ExpertsDown
        if self.shared_gate is not None:
            kinds["shared_gate"] = GateWeight
        if self.shared is not None:
            kinds["shared"] = SwiGLUMLP
            kinds |= {"shared.gate_up": ColumnParallelLinear, "shared.down": RowParallelLinear}
        for name, kind in kinds.items():
            child = self.get_submodule(name)
            is_replaced = not isinstance(child, kind) or type(child).forward is not kind.forward
            if is_replaced or has_own_hooks(child):  # a FLOP counter's global hooks may stay
                raise ValueError(
                    f"MixtureOfExperts computes with the weights of its `{name}`, and never calls "
                    "it. So put any hook, wrapper or FSDP2 unit on the MixtureOfExperts itself"
                )
        guard_forward(self)
        if x.around is not None:  # the caller has compared the ranks, and started the gather
            return
        if self.sequence_parallel:
            check_equal_shards("x", x.tensor, self._group)
        else:
            check_replicated("x", x.tensor, self._group)

    def _shared_expert(
        self, x: Activation, triton: bool
    ) -> tuple[SharedExpert | None, SharedWeights]:
        """Return the shared expert's steps for one call, and the tensors that they train."""
        if self.shared is None:
            return None, SharedWeights()
        column, row = self.shared.linears()
        (gate_up, gate_up_weight), (down, down_weight) = column._matmul(x), row._matmul(x)
        activation = Gate(GatedSpec(self.activation, triton, self.clamp, interleaved=True))
        return SharedExpert(gate_up, down, activation, self._group.size), SharedWeights(
            gate_up_weight,
            column.local_bias(),
            down_weight,
            None if row.bias is None else stand_ins(row._sharding, {"bias": row.bias})["bias"],
            None if self.shared_gate is None else self.shared_gate.operand()[0],
        )
