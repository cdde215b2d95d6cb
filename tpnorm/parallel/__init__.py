"""Collectives, sharded parameters and gradient reduction. No kernels."""
