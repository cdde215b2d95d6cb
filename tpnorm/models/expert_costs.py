"""What a decoder's experts cost, for estimates of memory and FLOPs."""

import math

from torch import nn

from tpnorm.kernels.spec import EXPERT_ROWS
from tpnorm.models.config import LlamaConfig
from tpnorm.parallel.state import entries

_SAVED_LOAD = 1.25  # experts keep gate and up for this multiple of an even load


def stacked_names(module: nn.Module) -> set[str]:
    """Return the names of the weights and adapters that have a matrix for each expert."""
    return {entry.name for entry in entries(module) if len(entry.layout.shape) == 3}


def experts_bytes(
    config: LlamaConfig, tokens: int, ranks: int, itemsize: int
) -> tuple[float, float]:
    """Estimate what one layer's experts on a rank keep for backward, and what they hold besides."""
    assert config.num_experts is not None
    hidden, ffn, top_k = config.hidden_size, config.expert_size(), config.num_experts_per_tok
    own = math.ceil(config.num_experts / ranks)
    shared = tokens * (config.shared_expert_intermediate_size or 0) / ranks
    # Temporary buffers have room for all tokens to choose this rank's experts.
    most, padding = tokens * min(top_k, own), own * EXPERT_ROWS
    kept = min(most, _SAVED_LOAD * tokens * top_k * own / config.num_experts)
    of_routing = 4 * (tokens * (config.num_experts + 4 * top_k) + 2 * most)
    saved = itemsize * 2 * ((kept + padding) * ffn + shared) + of_routing
    of_weights = 2 * own * 3 * ffn * hidden  # a cast or adapted copy, and the wgrads
    return saved, itemsize * ((most + padding) * (hidden + 3 * ffn) + 3 * shared + of_weights)
