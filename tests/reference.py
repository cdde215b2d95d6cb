"""Compares a module on any number of ranks with plain float64 torch."""

import torch

from tests.parity import assert_same, randomise, run


def assert_matches(module, reference, x, cut_input=None, cut_output=None, **options):
    """`reference(x, parameters)` is unsharded. The cuts give this rank's part of a whole."""
    cut_input, cut_output = cut_input or (lambda t: t), cut_output or (lambda t: t)
    parameters = {name: p.double().requires_grad_() for name, p in randomise(module).items()}
    exact = x.double().requires_grad_() if x.is_floating_point() else x
    want = reference(exact, parameters)
    upstream = torch.randn_like(want, dtype=torch.float32)
    want.backward(upstream.double())
    out, dx, grads = run(module, cut_input(x), cut_output(upstream), **options)
    assert_same(out, cut_output(want.detach()))
    assert_same(grads, {name: p.grad for name, p in parameters.items()})
    if x.is_floating_point():
        assert_same(dx, cut_input(exact.grad))
