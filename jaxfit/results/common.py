"""What all results share."""

import html
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


class Immutable:
    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def as_html(heading: str, table: "pd.DataFrame", notes: list[str]) -> str:
    """For a notebook. MathJax is told to leave a user's dollar signs alone."""
    cells = table.to_html(max_rows=40, float_format="{:.7g}".format)
    text = "<br>".join(map(html.escape, notes))
    body = f"<p><strong>{html.escape(heading)}</strong></p>{cells}<p>{text}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
