"""How much of the hardware a run uses."""

import math
import resource
import sys
from argparse import Namespace

import torch

from tpnorm.hf.llama import Llama
from tpnorm.models.expert_costs import stacked_names
from tpnorm.parallel.state import local_shards

# The makers' dense bf16 TFLOP/s. The first entry that a device's name contains applies.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "MI300X": 1307,
}


def flops_per_token(model: Llama, seq_len: int) -> int:
    """Return the FLOPs of forward and backward, with no recomputation and no causal discount.

    Of a layer's experts, only those count that a token goes through.
    """
    config = model.config
    assert config.head_dim is not None
    flops, stacked = 0, stacked_names(model.layers)
    for name, weight, (rows, *rest), _ in local_shards(model.layers):
        if rest:
            active = (config.num_experts_per_tok if name in stacked else rows) * math.prod(rest)
            flops += (6 if weight.requires_grad else 4) * active  # a frozen one has no wgrad
    flops += (6 if model.norm.weight.requires_grad else 4) * config.vocab_size * config.hidden_size
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * seq_len
    return flops + 12 * attention


def peak_flops(args: Namespace, device: torch.device) -> float | None:
    """Return the peak FLOP/s of one device, or None where it is not known."""
    if args.peak_tflops is not None:
        return args.peak_tflops * 1e12
    if device.type != "cuda" or args.dtype != "bfloat16":
        return None
    name = torch.cuda.get_device_name(device).replace("-", " ")
    peaks = [tflops * 1e12 for model, tflops in _PEAKS.items() if f"{model} " in f"{name} "]
    return peaks[0] if peaks and "MIG" not in name else None  # MIG is a slice of a GPU


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this rank has held: a GPU's tensors, or resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
