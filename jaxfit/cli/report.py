"""The HTML report: one page that needs no network and no other file."""

import base64
import hashlib
import platform
import shlex
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from jaxfit import __version__
from jaxfit.cli.findings import BY_GROUP, Findings, Fitted, OneFit, is_doubtful
from jaxfit.results.comparison import Comparison
from jaxfit.results.fit import FitResult
from jaxfit.results.mixed import MixedResult

_MOST_ROWS = 2000
# In characters, as report.html lays them out. A longer text wraps, and a wider table continues
# below with its keys repeated.
_PAGE_WIDTH, _TEXT_WIDTH, _PADDING = 115, 26, 3


@dataclass
class _Section:
    heading: str
    sound: bool
    verdict: str
    notes: list[str]
    picture: str = ""
    equation: str = ""
    # Each is a caption, how many cells name a row, and rows of text under a row of names.
    tables: list[tuple[str, int, list[tuple[str, ...]]]] = field(default_factory=list)

    def add_table(self, frame: pd.DataFrame, caption: str = "", style: str = "{:.5g}") -> None:
        def spell(cell: object) -> str:
            return (
                "" if pd.isna(cell) else (style if isinstance(cell, float) else "{}").format(cell)
            )

        if len(frame) > _MOST_ROWS:
            caption += f" These are the first {_MOST_ROWS} of {len(frame)} rows: --json has all."
        frame = frame.head(_MOST_ROWS)
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        keys = [[str(level.name), *map(str, level)] for level in levels]
        columns = [[str(name), *map(spell, cells)] for name, cells in frame.items()]
        room = _PAGE_WIDTH - sum(map(_measure_width, keys))
        while columns:
            count = max(1, (np.cumsum(list(map(_measure_width, columns))) <= room).sum())
            self.tables.append(
                (caption, len(keys), list(zip(*keys, *columns[:count], strict=True)))
            )
            caption, columns = "", columns[count:]


def render_page(findings: Findings) -> str:
    asked, sections = findings.asked, []
    if isinstance(findings.result, Comparison):
        sections.append(_describe_comparison(findings, findings.result))
    if findings.best is not None:
        sections.append(_describe_fit(findings, findings.best))
    source = Path(asked.file).expanduser()
    digest = hashlib.sha256(source.read_bytes()).hexdigest() if source.is_file() else "not a file"
    versions = [f"jaxfit {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in ("jax", "optax", "numpy", "pandas")]
    settings = {
        "Command": shlex.join(["jaxfit", *asked.context.obj]),
        "SHA-256 of the file": digest,
        "Loss and seed": f"{asked.loss}, {asked.seed}",
        "Versions": ", ".join(versions),
    }
    template = files("jaxfit.cli").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=source.name, sections=sections, settings=settings
    )


def _describe_comparison(findings: Findings, comparison: Comparison) -> _Section:
    verdict, *notes = comparison._notes()
    is_sound = findings.best is not None
    section = _Section("Comparison", is_sound, verdict if is_sound else "No fit is sound.", notes)
    section.add_table(comparison._shown())
    if (gaps := findings.by_group) is not None:
        section.add_table(gaps, BY_GROUP, "{:.1f}")
    if comparison._results:
        section.picture = _encode_picture(findings, comparison)
    return section


def _describe_fit(findings: Findings, result: Fitted) -> _Section:
    notes, estimates, one = result._notes(), findings.estimates, isinstance(result, OneFit)
    heading = f"Estimates: {findings.best_label}" if findings.best_label else "Estimates"
    verdict, sound = notes.pop(-1 if one else 0), not is_doubtful(result)
    picture = _encode_picture(findings, result)
    section = _Section(heading, sound, verdict, notes + estimates.notes, picture, result.equation)
    section.add_table(estimates.round_to_errors(), estimates.caption)
    if isinstance(result, MixedResult):
        section.add_table(result.spreads(estimates.level), "The spreads, with their limits.")
        modes = result.to_frame().iloc[:, result.keys.nlevels :].set_axis(result.keys)
        section.add_table(modes, "Each group's conditional modes.")
    elif not isinstance(result, FitResult):
        quality = {name: getattr(result, name) for name in ("rss", "r2", "status")}
        frame = pd.DataFrame(quality, result.keys).assign(flags=result._columns([])["flags"])
        section.add_table(frame, "Each group's fit.")
    return section


def _encode_picture(findings: Findings, result: Fitted | Comparison) -> str:
    return base64.b64encode(findings.draw(result, "png", dpi=150)).decode()


def _measure_width(column: list[str]) -> int:
    heading, *cells = column
    return min(max(map(len, [*heading.split(), *cells])), _TEXT_WIDTH) + _PADDING
