"""`parallelize` on every causal language model in transformers, against one process."""
