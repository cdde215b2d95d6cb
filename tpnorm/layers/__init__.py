"""nn.Modules, made of `tpnorm.ops` and `tpnorm.parallel`."""
