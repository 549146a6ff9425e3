"""The HTML report: one page that needs no network and no other file."""

import base64
import hashlib
import platform
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from jaxfit import __version__
from jaxfit.cli.documents import by_group
from jaxfit.cli.estimates import Fitted
from jaxfit.cli.figures import picture
from jaxfit.cli.outcome import BY_GROUP, Outcome, is_doubtful
from jaxfit.results.comparison import Comparison
from jaxfit.results.fit import FitResult

_MOST_ROWS = 2000
# In characters, as report.html lays them out. A longer text wraps, and a wider table continues
# below with its keys repeated.
_PAGE_WIDTH, _TEXT_WIDTH, _PADDING = 115, 26, 3


@dataclass
class _Block:
    """Some columns of a table. The first `n_keys` cells of a row name it."""

    names: list[str]
    rows: list[list[str]]
    n_keys: int


@dataclass
class _Table:
    blocks: list[_Block]
    caption: str


@dataclass
class _Section:
    heading: str
    sound: bool
    verdict: str
    notes: list[str]
    picture: str = ""
    equation: str = ""
    tables: list[_Table] = field(default_factory=list)


def page(outcome: Outcome) -> str:
    request, sections = outcome.request, []
    if isinstance(outcome.result, Comparison):
        sections.append(_comparison(outcome, outcome.result))
    if outcome.best is not None:
        sections.append(_fit(outcome, outcome.best))
    source = Path(request.file).expanduser()
    digest = hashlib.sha256(source.read_bytes()).hexdigest() if source.is_file() else "not a file"
    versions = [f"jaxfit {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in ("jax", "optax", "numpy", "pandas")]
    settings = {
        "Command": shlex.join(["jaxfit", *request.context.obj]),
        "SHA-256 of the file": digest,
        "Loss and seed": f"{request.loss}, {request.seed}",
        "Versions": ", ".join(versions),
    }
    template = files("jaxfit.cli").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=source.name, sections=sections, settings=settings
    )


def _comparison(outcome: Outcome, comparison: Comparison) -> _Section:
    verdict, *notes = comparison._notes()
    if outcome.best is None:
        verdict = "No fit is sound."
    section = _Section("Comparison", outcome.best is not None, verdict, notes)
    section.tables.append(_table(comparison._shown()))
    if (gaps := by_group(comparison)) is not None:
        section.tables.append(_table(gaps, BY_GROUP, "{:.1f}"))
    if comparison._results:
        section.picture = _encoded(outcome, comparison)
    return section


def _fit(outcome: Outcome, result: Fitted) -> _Section:
    notes, estimates, one = result._notes(), outcome.estimates, isinstance(result, FitResult)
    heading = f"Estimates: {outcome.best_label}" if outcome.best_label else "Estimates"
    verdict, sound = notes.pop(-1 if one else 0), not is_doubtful(result)
    section = _Section(heading, sound, verdict, notes + estimates.doubts, _encoded(outcome, result))
    section.equation = result.equation
    section.tables.append(_table(estimates.shown(), estimates.caption))
    if not isinstance(result, FitResult):
        quality = {name: getattr(result, name) for name in ("rss", "r2", "status")}
        frame = pd.DataFrame(quality, result.keys).assign(flags=result._columns([])["flags"])
        section.tables.append(_table(frame, "Each group's fit."))
    return section


def _encoded(outcome: Outcome, result: Fitted | Comparison) -> str:
    return base64.b64encode(picture(result, outcome.request, "png", dpi=150)).decode()


def _table(frame: pd.DataFrame, caption: str = "", style: str = "{:.5g}") -> _Table:
    def text(cell: object) -> str:
        return "" if pd.isna(cell) else style.format(cell) if isinstance(cell, float) else str(cell)

    if len(frame) > _MOST_ROWS:
        caption += f" These are the first {_MOST_ROWS} of {len(frame)} rows: --json has them all."
    frame = frame.head(_MOST_ROWS)
    keys = [
        [str(name), *map(str, frame.index.get_level_values(i))]
        for i, name in enumerate(frame.index.names)
    ]
    columns = [[str(name), *map(text, cells)] for name, cells in frame.items()]
    blocks = []
    for some in _side_by_side(columns, _PAGE_WIDTH - sum(map(_width, keys))):
        names, *rows = map(list, zip(*keys, *some, strict=True))
        blocks.append(_Block(names, rows, len(keys)))
    return _Table(blocks, caption)


def _width(column: list[str]) -> int:
    heading, *cells = column
    return min(max(map(len, [*heading.split(), *cells])), _TEXT_WIDTH) + _PADDING


def _side_by_side(columns: list[list[str]], room: int) -> Iterator[list[list[str]]]:
    while columns:
        count = max(1, (np.cumsum(list(map(_width, columns))) <= room).sum())
        yield columns[:count]
        columns = columns[count:]
