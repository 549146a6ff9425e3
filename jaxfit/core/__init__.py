"""Residuals, losses and small linear algebra: pure JAX, with the lanes on the last axis."""
