"""Splits packed QKV into heads, with QK norm and RoPE in the same pass."""
