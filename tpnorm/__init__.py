"""Tensor-parallel training layers on fused Triton kernels."""

from tpnorm import testing
from tpnorm.checkpointing.layers import checkpoint_layers
from tpnorm.context.api import context_parallel
from tpnorm.context.stripes import gather_context, scatter_context
from tpnorm.fused.log_probs import linear_log_probs
from tpnorm.fused.loss import linear_cross_entropy
from tpnorm.graphs.step import graph_step
from tpnorm.hf.llama import Llama
from tpnorm.hf.parallelize.api import parallelize
from tpnorm.hf.policy import iter_full_weights, lora_disabled
from tpnorm.hf.trainers import parallel_trainer
from tpnorm.host_reads import no_host_reads
from tpnorm.interleave.stacks import Interleaved
from tpnorm.layers.attention import ParallelAttention
from tpnorm.layers.block import PreNorm
from tpnorm.layers.embedding import VocabParallelEmbedding
from tpnorm.layers.linear import ColumnParallelLinear, RowParallelLinear
from tpnorm.layers.mlp import SwiGLUMLP
from tpnorm.layers.moe import MixtureOfExperts
from tpnorm.layers.norm import AddLayerNorm, AddRMSNorm, LayerNorm, ParallelAddNorm, RMSNorm
from tpnorm.layers.routing import record_routing
from tpnorm.layers.sublayer import Sublayer
from tpnorm.layers.ungated_mlp import ParallelMLP
from tpnorm.models.adapters import add_lora, merge_lora
from tpnorm.models.config import LlamaConfig
from tpnorm.models.decoder import LlamaOutput
from tpnorm.ops.dropout import dropout_mask
from tpnorm.ops.gated.api import geglu, swiglu
from tpnorm.ops.norm.api import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    parallel_add_norm,
    rms_norm,
)
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.optim.muon import Muon
from tpnorm.parallel.clipping import clip_grad_norm_
from tpnorm.parallel.coalescing import coalesce_grad_reduce, compile_forward
from tpnorm.parallel.collectives import (
    copy_to_group,
    gather_sequence,
    reduce_from_group,
    reduce_scatter_sequence,
    scatter_sequence,
)
from tpnorm.parallel.own_shards import shard_parameter
from tpnorm.parallel.parameters import to_local
from tpnorm.parallel.replication import replicate
from tpnorm.parallel.state import full_grads, full_state_dict, load_full_state_dict, local_shards

__version__ = "0.2.0"

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "ColumnParallelLinear",
    "Interleaved",
    "LayerNorm",
    "Llama",
    "LlamaConfig",
    "LlamaOutput",
    "MixtureOfExperts",
    "Muon",
    "ParallelAddNorm",
    "ParallelAttention",
    "ParallelMLP",
    "PreNorm",
    "RMSNorm",
    "RowParallelLinear",
    "Sublayer",
    "SwiGLUMLP",
    "TokenLayout",
    "VocabParallelEmbedding",
    "add_layer_norm",
    "add_lora",
    "add_rms_norm",
    "checkpoint_layers",
    "clip_grad_norm_",
    "coalesce_grad_reduce",
    "compile_forward",
    "context_parallel",
    "copy_to_group",
    "dropout_mask",
    "full_grads",
    "full_state_dict",
    "gather_context",
    "gather_sequence",
    "geglu",
    "graph_step",
    "iter_full_weights",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "load_full_state_dict",
    "local_shards",
    "lora_disabled",
    "merge_lora",
    "no_host_reads",
    "parallel_add_norm",
    "parallel_trainer",
    "parallelize",
    "record_routing",
    "reduce_from_group",
    "reduce_scatter_sequence",
    "replicate",
    "rms_norm",
    "scatter_context",
    "scatter_sequence",
    "shard_parameter",
    "swiglu",
    "testing",
    "to_local",
]
