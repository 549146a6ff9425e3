"""A population as a saved document: its typical curve's, with one more section."""

from typing import TYPE_CHECKING

import numpy as np

from jaxfit.data.constraints import Constraints
from jaxfit.files import saved, schema
from jaxfit.files.schema import Document
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.fits import Flag, flag_names
from jaxfit.pipeline.groups import Groups
from jaxfit.pipeline.mixed.fit import MixedFit
from jaxfit.pipeline.mixed.information import Allowance
from jaxfit.pipeline.mixed.population import Effects
from jaxfit.pipeline.plan import ParameterSettings
from jaxfit.pipeline.single import RowSelection
from jaxfit.pipeline.tasks import Fit

if TYPE_CHECKING:
    import pandas as pd

# The key in a file, and the attribute that it is read from and into.
_ARRAYS = {"theta": "theta", "modes": "own", "modes_root": "own_root", "shrinkage": "shrinkage"}
_NUMBERS = {"log_marginal": "log_marginal", "rss": "rss", "r2": "r2"}
_AS_THEY_ARE = {"parameters": "n_parameters", "steps": "steps", "message": "message"}
_ALLOWANCE = {key: key for key in ("covariance", "slopes", "scatter", "bias", "groups")}


def encode_population(fit: MixedFit) -> Document:
    groups, effects = fit.groups, fit.effects
    section = {
        **{key: getattr(fit, name) for key, name in (_ARRAYS | _NUMBERS | _AS_THEY_ARE).items()},
        "data": saved.encode_lane(groups.table, schema.DATA),
        "keys": [
            _encode_level(groups.keys.get_level_values(i)) for i in range(groups.keys.nlevels)
        ],
        "order": groups.order,
        "sizes": groups.sizes,
        "random": effects.blocks,
        "height": effects.height,
        "spread": saved.encode_lane(fit.covariance, schema.SPREAD),
        "allowance": {key: getattr(fit.allowance, name) for key, name in _ALLOWANCE.items()},
        "sandwich": fit.sandwich,
        "nodes": fit.nodes,
        "flags": flag_names(fit.flags),
    }
    return saved.encode(fit.typical, RowSelection()) | {"population": saved.as_json(section)}


def restore_population(document: Document, typical: Fit) -> MixedFit:
    section, p = document["population"], typical.fits.theta.size
    order, sizes = np.array(section["order"], int), np.array(section["sizes"], int)
    settings = ParameterSettings(Constraints(*np.zeros((3, 1, 0))))
    groups = Groups(
        saved.decode_data(section), _decode_keys(section["keys"]), order, sizes, settings
    )
    blocks, names = (
        tuple(map(tuple, section["random"])),
        typical.plan.options.likelihood.noise_names,
    )
    spread, sandwich = saved.decode_lane(section["spread"], schema.SPREAD), section["sandwich"]
    allowance = {name: np.array(section["allowance"][k], float) for k, name in _ALLOWANCE.items()}
    stored: Document = {name: section[key] for key, name in _AS_THEY_ARE.items()}
    stored |= {name: float(section[key]) for key, name in _NUMBERS.items()}
    stored |= {name: np.array(section[key], float) for key, name in _ARRAYS.items()}
    return MixedFit(
        groups=groups,
        effects=Effects(p, blocks, names, float(section["height"])),
        typical=typical,
        covariance=Covariance(**(spread | {"lost": spread["lost"] > 0}), kind="joint"),
        allowance=Allowance(**allowance),
        sandwich=None if sandwich is None else np.array(sandwich, float),
        nodes=tuple(section["nodes"]),
        flags=sum(Flag[name.upper()].value for name in section["flags"]),
        **stored,
    )


def decode_any(document: Document, code: saved.Code) -> tuple[Fit, RowSelection] | MixedFit:
    fit, rows = saved.decode(document, code)
    return restore_population(document, fit) if "population" in document else (fit, rows)


def _encode_level(level: "pd.Index") -> Document:
    """Keys that are neither numbers nor text become text, from which dates are read back."""
    dtype = getattr(level.dtype, "categories", level).dtype
    values = [
        None if is_missing else key if isinstance(key, str | int | float) else str(key)
        for key, is_missing in zip(level.tolist(), level.isna(), strict=True)
    ]
    return {
        "name": level.name,
        "values": values,
        "dtype": str(dtype) if dtype.kind in "Mm" else None,
    }


def _decode_keys(levels: list[Document]) -> "pd.Index":
    import pandas as pd

    each = [
        pd.Index(
            [np.nan if key is None else key for key in level["values"]],
            level["dtype"],
            name=level["name"],
        )
        for level in levels
    ]
    return each[0] if len(each) == 1 else pd.MultiIndex.from_arrays(each)
