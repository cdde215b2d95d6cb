"""Matmuls whose result is symmetric, for Muon."""
