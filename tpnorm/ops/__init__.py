"""Differentiable functions on one device: argument checks, autograd, and the PyTorch path."""
