"""Benchmarks of tpnorm beside its peers: ``python -m benchmarks.ops`` and ``benchmarks.blocks``."""
