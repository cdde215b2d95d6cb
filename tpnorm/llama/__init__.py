"""The Llama model and its configuration."""
