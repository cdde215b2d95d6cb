"""Transformer layers and a whole Llama beside Megatron, DTensor, transformers and Liger."""
