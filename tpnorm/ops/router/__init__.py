"""The router of a mixture of experts. Its autograd function is in `tpnorm.fused.experts`."""
