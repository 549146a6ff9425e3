"""The XLA backend: for GPUs, Optax, and models that only JAX can run."""
