"""The fused kernels beside eager PyTorch, torch.compile, Liger and flash-attn."""
