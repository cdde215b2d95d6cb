"""Triton kernels and their launch shapes. Tensors in, tensors out: no autograd, no ranks.

`spec` and `tiles` import without Triton; the other modules need it.
"""
