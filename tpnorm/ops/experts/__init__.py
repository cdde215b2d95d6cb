"""The SwiGLU experts of a mixture of experts."""
