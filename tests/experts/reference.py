"""A mixture of experts in plain float64 torch, from a full state dict."""

import torch
import torch.nn.functional as F

import tpnorm
from tests.ops.test_experts import GATES, every_token_through_every_expert
from tests.parity import DEVICE, randomise

HIDDEN, FFN = 16, 8


def build(group=None, experts=5, top_k=2, norm=False, **options):
    """A layer with random weights, which are the same on any group."""

    def layer(group, **more):
        where = {
            name: options[name]
            for name in ("sequence_parallel", "seq_dim", "dtype")
            if name in options
        }
        where |= {"tp_group": group, "device": DEVICE}
        moe = tpnorm.MixtureOfExperts(HIDDEN, FFN, experts, top_k, **options | where | more)
        return tpnorm.PreNorm(tpnorm.AddRMSNorm(HIDDEN, **where), moe) if norm else moe

    torch.manual_seed(0)
    whole = layer(None)
    randomise(whole)
    module = layer(group)
    tpnorm.load_full_state_dict(module, tpnorm.full_state_dict(whole))
    return module


def mixture(layer, weights, x, experts=None):
    """Return the output for `x`, and the router's logits. `layer` gives only the options."""
    tokens = x.reshape(-1, x.shape[-1])
    logits = F.linear(tokens, weights["router.weight"])
    scores = logits.sigmoid() if layer.scores == "sigmoid" else logits.softmax(1)
    chosen = scores.topk(layer.top_k).indices if experts is None else experts.flatten(0, -2)
    picked = scores.gather(1, chosen)
    out = every_token_through_every_expert(
        tokens,
        chosen,
        picked / picked.sum(1, keepdim=True) if layer.normalize else picked,
        weights["gate_up.weight"],
        weights["down.weight"],
        gate_up_bias=weights.get("gate_up.bias"),
        down_bias=weights.get("down.bias"),
        activation=layer.activation,
        clamp=layer.clamp,
    )
    if "shared.down.weight" in weights:
        both = F.linear(
            tokens, weights["shared.gate_up.weight"], weights.get("shared.gate_up.bias")
        )
        g, u = both.chunk(2, 1)
        if layer.clamp is not None:
            g, u = g.clamp(max=layer.clamp), u.clamp(-layer.clamp, layer.clamp)
        inner = GATES[layer.activation](g, u)
        shared = F.linear(inner, weights["shared.down.weight"], weights.get("shared.down.bias"))
        if "shared_gate.weight" in weights:
            shared = shared * F.linear(tokens, weights["shared_gate.weight"]).sigmoid()
        out = out + shared
    return out.view(x.shape), logits


def balancing_loss(logits, top_k, real):
    """The Switch Transformer's loss over the rows of `logits` that are `real`."""
    shares = logits[real].softmax(1)
    chosen = F.one_hot(shares.topk(top_k).indices, shares.shape[1]).sum(1)
    return shares.shape[1] * (chosen.double().mean(0) * shares.mean(0)).sum()


def float64_leaves(module):
    state = tpnorm.full_state_dict(module)
    return {name: t.to(DEVICE, torch.float64).requires_grad_() for name, t in state.items()}
