"""The trainer: `torchrun -m tpnorm.train`."""

from tpnorm.train.cli import main

__all__ = ["main"]
