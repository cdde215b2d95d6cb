"""Other libraries' signatures on tpnorm's kernels: one module for each library.

None of them imports the library that it stands in for.
"""

from tpnorm.compat import colossalai, flash_attn, megatron, transformers, xformers

__all__ = ["colossalai", "flash_attn", "megatron", "transformers", "xformers"]
