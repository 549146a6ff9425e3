"""Selecting and merging lanes on the host."""

from typing import Any

import jax
import numpy as np

from jaxfit.core.assess import Outcome


def take(tree: Any, lanes: Any) -> Any:
    return jax.tree.map(lambda a: a[lanes] if np.ndim(a) else a, tree)


def joined(parts: list[Outcome]) -> Outcome:
    """All their lanes, without the logs, whose lengths differ."""
    parts = [part._replace(history=None, path=None) for part in parts]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def put(outcome: Outcome, lanes: np.ndarray, part: Outcome) -> Outcome:
    """`outcome` with these lanes replaced. It keeps only what both have."""
    if len(lanes) == len(outcome.theta) == 1:
        return part

    def merge(whole: Any, some: Any) -> Any:
        if whole is None or some is None:
            return None
        whole = np.array(whole, float)
        whole[lanes] = some
        return whole

    return Outcome(*map(merge, outcome._replace(history=None, path=None), part))
