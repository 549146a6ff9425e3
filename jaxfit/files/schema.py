"""The saved format. Its names are its own: nothing here follows from how the code calls things.

A change to what is written needs a new VERSION, a step in `upgrade`, and a file in tests/fixtures.
"""

from typing import Any, TypeAlias

Document: TypeAlias = dict[str, Any]  # of JSON's types, with "nan", "inf" and "-inf" as text

FORMAT, VERSION = "jaxfit result", 3

# For each section, the key in a file and the attribute that it is read from and into.
DATA = {
    "x": "x",
    "y": "y",  # its logarithm under lognormal noise, and the share of successes for a binomial
    "weight": "weight",
    "x_sigma": "x_sigma",
    "whiten": "whiten",
    "f_scale": "scale",
    "limits": "limits",  # of censoring, encoded as y is
}
OUTCOME = {
    "theta": "theta",
    "variance": "variance",
    "cost": "cost",
    "rss": "rss",
    "total": "total",
    "used": "used",
    "dispersion": "dispersion",
    "distance": "distance",
    "rounding": "rounding",
    "inflation": "inflation",
    "pattern": "autocorrelation",
    "serial": "serial",
    "trends": "trends",
    "pearson": "pearson",
    "pearson_dof": "pearson_dof",
    "steps": "steps",
    "factor": "factor",
    "history": "history",
    "path": "path",
    "rival": "rival",
}
SPREAD = {"root": "root", "null": "null", "lost": "lost", "dof": "dof", "excess": "excess"}
AXIS = {
    "label": "label",
    "origin": "origin",
    "seconds": "seconds",
    "zone": "zone",
    "unit": "given_unit",
    "levels": "levels",
}
SETTINGS = {
    "search": "search",
    "f_scale": "f_scale",
    "max_steps": "max_steps",
    "tol": "tol",
    "seed": "seed",
    "aic_counts_x_sigma": "aic_counts_x_sigma",
}
STOPS = ("running", "tolerance", "stalled", "max_steps", "not_finite", "diverged")


def upgrade(document: Document) -> Document:
    """A document of any released version, as one of this version."""
    for step in (_from_version_1, _from_version_2)[document["format_version"] - 1 :]:
        document = step(document)
    return document


def _from_version_2(old: Document) -> Document:
    keys = {"power": "noise_power", "scale": "robust_scale", "variance": "noise_variance"}
    noise = {name: old["outcome"].get(key) for name, key in keys.items()}
    if old["options"]["noise"] != "power":  # It had a power of 1 for robust, relative noise.
        noise["power"] = None
    axes = [axis | {"unit": None, "levels": []} for axis in old["layout"]["x"]]
    return old | {
        "noise": {name: value for name, value in noise.items() if value is not None},
        "layout": old["layout"] | {"x": axes, "y_unit": None},
        "options": old["options"] | {"aic_counts_x_sigma": False},
        "log": [],
        "covariates": {},
    }


def _from_version_1(old: Document) -> Document:
    options, data, layout = old["options"], old["data"], old["layout"]
    outcome = {key: value and value[0] for key, value in old["outcome"].items()}
    estimated_scale = data["scale"] if options["f_scale"] is None else None
    formula, omitted = old["model"]["formula"], old["omitted_rows"]
    return {
        "model": {**old["model"], "parts": None, "formula": formula},
        "params": old["params"],
        "tied": {},
        "priors": None,
        "flags": old["flags"],
        "stop": STOPS[int(outcome["stop"])],
        "options": {**options, "noise": "constant", "own_loss": False},
        "layout": {
            **layout,
            # Its dates were in UTC if they had a zone, and it didn't say whether they had.
            "x": [{**axis, "zone": axis["origin"] and "UTC"} for axis in layout["x"]],
            "outputs": {"shape": [], "complex": False, "labels": []},
        },
        "start": old["start"],
        "bounds": None if data["lower"] is None else [data["lower"], data["upper"]],
        "data": {**data, "f_scale": options["f_scale"]},
        "rows": {"count": data["count"] + len(omitted), "omitted": omitted},
        "outcome": {
            **outcome,
            "pattern": 0.0,
            "rival": old["rival"],
            "robust_scale": estimated_scale,
        },
        "spread": old["spread"],
    }
