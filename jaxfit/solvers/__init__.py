"""The solvers: pure JAX functions of an objective and a start."""
