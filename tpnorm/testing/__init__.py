"""Checks that a module gives the outputs and gradients of one process when it is sharded."""

from tpnorm.testing.parity import assert_gradient_parity

__all__ = ["assert_gradient_parity"]
