"""A mixture of experts between the two collectives of a dense MLP."""
