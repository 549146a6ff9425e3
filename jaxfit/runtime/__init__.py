"""JAX's settings, compilation and threads."""
