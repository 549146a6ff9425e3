"""Curve fitting on JAX."""

from jaxfit.errors import FitWarning, InputError, ModelError

__version__ = "0.1.0"
__all__ = ["FitWarning", "InputError", "ModelError"]
