"""What the library raises and warns with."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral


class InputError(ValueError):
    """The data or an option can't be used."""


class ModelError(ValueError):
    """The model can't be used."""


class FitWarning(UserWarning):
    """A fit ran, but its result can't be trusted as it stands."""


def unknown(kind: str, name: object, choices: Iterable[object]) -> InputError:
    """The error for a name that isn't among `choices`, with its near matches."""
    known = [str(choice) for choice in choices]
    folded = {choice.casefold(): choice for choice in known}
    near = [repr(folded[match]) for match in get_close_matches(str(name).casefold(), folded)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    listed = ", ".join(map(repr, known[:30])) + (", ..." if len(known) > 30 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed}.")


def printable(text: object) -> str:
    """A user's text, with no control characters for a terminal to act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def require_count(name: str, value: float, least: int) -> None:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or not least <= value < 2**31:
        raise InputError(f"{name} must be a whole number from {least} to 2**31, not {value!r}.")
