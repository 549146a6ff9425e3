"""Pint's and Astropy's quantities, as numbers in the data's units. Neither library is imported."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from jaxfit.errors import InputError

_X_POWERS, _Y_POWERS = range(-4, 5), (-1, 0, 1)  # in the unit of a parameter


def find_unit(value: Any) -> str | None:
    """That of a quantity, or of the first in a list of them."""
    if isinstance(value, list | tuple):
        is_plain = {float, int}.issuperset(map(type, value))
        return None if is_plain else next(filter(None, map(find_unit, value)), None)
    if _is_pint(value):
        return f"{value.units:D}" or "dimensionless"
    return (str(value.unit) or "1") if _is_astropy(value) else None


def _is_pint(value: object) -> bool:
    return hasattr(type(value), "m_as")


def _is_astropy(value: object) -> bool:
    return isinstance(value, np.ndarray) and hasattr(getattr(value, "unit", None), "decompose")


def convert(value: object, unit: str | None, label: str, spread: int = 0) -> Any:
    """A quantity as plain numbers in `unit`. Anything else is taken to be in it already.

    `spread` is 1 for a standard deviation and 2 for a variance, which ignore a scale's zero.
    """
    if type(value) is np.ndarray or (own := find_unit(value)) is None:
        return value
    if isinstance(value, list | tuple):
        return [convert(item, unit, label, spread) for item in value]
    if unit is None:
        raise InputError(
            f"{label} is in {own}, but the data have no unit to convert it to. "
            "Give the data as quantities too, or this as plain numbers."
        )
    numbers = _get_numbers(value)
    if own == unit and spread < 2:
        return numbers
    try:
        if spread:
            return numbers * _to_number(_step(value, own) / _step(value, unit) ** spread, "")
        converted = _to_number(_make(value, np.ma.getdata(numbers), own), unit)
    except (TypeError, ValueError, AttributeError):  # the bases of both libraries' errors
        wanted = f"the square of {unit}" if spread == 2 else unit
        raise InputError(f"{label} is in {own}, which doesn't convert to {wanted}.") from None
    return np.ma.array(converted, mask=numbers.mask) if np.ma.isMA(numbers) else converted


def convert_parameters(given: Any, x: Sequence[str | None], y: str | None, role: str) -> Any:
    """Starts, bounds or priors, with each quantity in the unit that those of x and y make for it.

    That is the product of their powers which has its dimension, where there is only one.
    """
    if type(given) is dict:
        return {k: convert_parameters(v, x, y, f"{role} for {k}") for k, v in given.items()}
    if type(given) in (list, tuple):
        return type(given)(convert_parameters(item, x, y, role) for item in given)
    if (own := find_unit(given)) is None:
        return given
    factors = []
    for along, a, b in product(x, _X_POWERS, _Y_POWERS):
        with suppress(TypeError, ValueError):
            unit = _step(given, along or "") ** a * _step(given, y or "") ** b
            factors.append(_to_number(_step(given, own) / unit, ""))
    is_of_data = own in (*x, y)
    # From a scale with another zero, a place and a width would convert differently.
    has_zero = is_of_data or _make(given, 0.0, own) == _step(given, own) * 0
    if not factors or not has_zero or not np.allclose(factors, factors[0], 1e-9, 0):
        raise InputError(
            f"{role} is in {own}, and the data's units don't settle what it should be in. "
            "Give it as a plain number."
        )
    return _get_numbers(given) * factors[0]


def _get_numbers(quantity: Any) -> Any:
    numbers = quantity.magnitude if _is_pint(quantity) else quantity.value
    is_masked = hasattr(numbers, "unmasked")  # by Astropy's own class
    return np.ma.array(numbers.unmasked, mask=numbers.mask) if is_masked else numbers


def _make(like: Any, numbers: np.ndarray | float, unit: str) -> Any:
    """A quantity of the same library."""
    return (type(like) if _is_pint(like) else type(1.0 * like.unit))(numbers, unit)


def _step(like: object, unit: str) -> Any:
    """A difference of one unit."""
    return _make(like, 1.0, unit) - _make(like, 0.0, unit)


def _to_number(quantity: Any, unit: str) -> Any:
    return _get_numbers(quantity.to(unit))
