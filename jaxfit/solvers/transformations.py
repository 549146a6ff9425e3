"""Optax's transformations: finding one by its name, and a name for one that was handed over."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:  # Optax is imported only once it is used.
    from optax import GradientTransformation, ScalarOrSchedule

Maker: TypeAlias = "Callable[[ScalarOrSchedule], GradientTransformation]"  # from a learning rate
Part: TypeAlias = tuple[str, dict[str, float]]  # the function that made it, and its settings

OWN_STEP = ("lbfgs", "polyak_sgd")  # they choose their own steps, and take no rate
SOME_RATE = 0.125  # to make a transformation that is only looked at


@cache
def named_optimizers() -> dict[str, Maker]:
    """Those of Optax and `optax.contrib` that need nothing but a learning rate."""
    import optax

    found: dict[str, Maker] = {"sgd": optax.sgd, "adam": optax.adam}
    for name, function in [*vars(optax).items(), *vars(optax.contrib).items()]:
        if inspect.isfunction(function) and not name.startswith(("scale", "_")):
            arguments = inspect.signature(function).parameters
            needed = {key for key, given in arguments.items() if given.default is given.empty}
            if "learning_rate" in arguments and needed <= {"learning_rate"}:
                found[name] = function
    found["noisy_sgd"] = partial(optax.noisy_sgd, key=0)
    return found | {name: lambda _, name=name: vars(optax)[name]() for name in OWN_STEP}


def describe(transformation: "GradientTransformation", with_rate: bool = True) -> str:
    """Such as "adamw(0.01, weight_decay=0.1)": the settings are those that aren't the usual."""
    parts = list(_parts(transformation.update, []))
    names = tuple(name for name, _ in parts)
    rates = [f"{-own['step_size']:g}" for _, own in parts if "step_size" in own and with_rate]
    rates += ["schedule"] * ("scale_by_schedule" in names)
    pieces = (name.removeprefix("scale_by_") for name in names if name not in _ONLY_THE_RATE)
    title, usual = _recipes().get(names, (" + ".join(dict.fromkeys(pieces)) or "sgd", None))
    settings = [
        f"{key}={value:g}"
        for i, (name, own) in enumerate(parts)
        for key, value in own.items()
        if key != "step_size" and value != (usual[i][1] if usual else _defaults(name)).get(key)
    ]
    return f"{title}({', '.join(rates + settings)})" if rates or settings else title


_ONLY_THE_RATE = ("identity", "scale", "scale_by_schedule")
_WRAPPERS = ("chain", "named_chain", "with_extra_args_support")


def _parts(value: object, seen: list[object]) -> Iterator[Part]:
    """A transformation keeps no record of itself, so this reads the closures that it is made of."""
    if isinstance(value, dict | tuple | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _parts(member, seen)
    elif inspect.isfunction(value) and "init" not in value.__name__ and value not in seen:
        name, held = value.__qualname__.partition(".")[0], inspect.getclosurevars(value).nonlocals
        if name not in _WRAPPERS and ("update" in value.__name__ or not seen):
            yield name, {k: v for k, v in held.items() if isinstance(v, float)}
        yield from _parts(held, [*seen, value])


def _defaults(name: str) -> dict[str, object]:
    import optax

    function = (vars(optax) | vars(optax.contrib)).get(name, lambda: None)
    return {key: given.default for key, given in inspect.signature(function).parameters.items()}


@cache
def _recipes() -> dict[tuple[str, ...], tuple[str, list[Part]]]:
    """The named optimizers and their usual settings, by the parts that they are made of."""
    import optax

    makers = named_optimizers() | {"momentum": partial(optax.sgd, momentum=0.9)}
    makers.pop("optimistic_adam", None)  # Optax has deprecated it, and making one would warn.
    recipes: dict[tuple[str, ...], tuple[str, list[Part]]] = {}
    for title in sorted(makers, key=len):
        parts = list(_parts(makers[title](SOME_RATE).update, []))
        recipes.setdefault(tuple(name for name, _ in parts), (title, parts))
    return recipes
