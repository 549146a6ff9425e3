"""A comparison of models on a batch, in which each curve has its own best."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from jaxfit.errors import InputError
from jaxfit.inference.wording import tally_doubts
from jaxfit.pipeline.fits import UNFITTED
from jaxfit.results.batch import BatchResult
from jaxfit.results.comparison import CLOSE, ModelComparison
from jaxfit.results.many import Values

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BatchComparison(ModelComparison):
    """`ranking[label]` is a `BatchResult`. The table is in order of the curves that each wins."""

    _gaps: np.ndarray  # (models, *batch): AICc over the curve's best, and NaN for an unsound fit
    _winners: np.ndarray  # their places in `_results`, or -1

    @np.errstate(all="ignore")
    def __init__(
        self,
        results: Mapping[str, BatchResult],
        sound: Mapping[str, np.ndarray],
        errors: Mapping[str, str],
    ) -> None:
        import pandas as pd

        is_sound = np.array(list(sound.values()))
        aicc, bic = (
            np.array([getattr(r, name) for r in results.values()]) for name in ("aicc", "bic")
        )
        first = np.lexsort([bic, aicc, ~is_sound], axis=0)[:1]
        gaps = np.where(is_sound, aicc - np.take_along_axis(aicc, first, 0), np.nan)
        winners = np.where(is_sound.any(0), first[0], -1)
        tried = np.any([result._lanes.flags & UNFITTED == 0 for result in results.values()], 0)
        weights = _weigh(gaps)
        rows = {
            label: {
                "wins": np.count_nonzero(winners == i),
                "weight": pd.Series(weights[i][tried]).mean(),
                "delta_aicc": pd.Series(gaps[i][tried]).median(),
                "sound": pd.Series(is_sound[i][tried]).mean(),
                "success": bool(is_sound[i].any()),
                "message": _describe(result, is_sound[i]),
            }
            for i, (label, result) in enumerate(results.items())
        }
        rows |= {k: {"wins": 0, "success": False, "message": text} for k, text in errors.items()}
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="model"))
        table = table.sort_values(["success", "wins", "weight"], ascending=False)
        super().__init__(table, results, _gaps=gaps, _winners=winners)

    @property
    def best_label(self) -> Values:
        """For each curve, that of its best model, or "" if no fit of it is sound."""
        return self.best._shaped(np.array([*self._results, ""], object)[self._winners])

    @property
    def best(self) -> BatchResult:
        """All the fits of the model that wins the most curves."""
        return self[next(label for label in self if label in self._results)]

    @property
    def delta_aicc(self) -> dict[str, Values]:
        """By label, the AICc over that of each curve's best. It is NaN for an unsound fit."""
        return dict(zip(self._results, map(self.best._shaped, self._gaps.copy()), strict=True))

    @property
    def weight(self) -> dict[str, Values]:
        """By label, the Akaike weight in each curve."""
        return dict(zip(self._results, map(self.best._shaped, _weigh(self._gaps)), strict=True))

    def f_test(self, first: str, second: str) -> NoReturn:
        """It is for one curve."""
        raise InputError("f_test is for one curve. In a batch, use delta_aicc.")

    def _notes(self) -> list[str]:
        winners, close = self._winners, np.count_nonzero(np.sum(self._gaps < CLOSE, 0) > 1)
        notes = [f"{winners.size} curves. In {close}, the leaders are within {CLOSE:g} in AICc."]
        if unsound := np.count_nonzero(winners < 0):
            notes.append(f"{unsound} have no sound fit.")
        flags = np.array([result._lanes.flags for result in self._results.values()])
        of_winners = np.take_along_axis(flags, np.maximum(winners, 0)[None], 0)[0][winners >= 0]
        notes += [f"Among the best fits: {doubt}" for doubt in tally_doubts(of_winners)]
        return [*notes, *self._list_failures()]

    def plot(self, ax: "Axes | None" = None, **unused: object) -> "Axes":
        """A map of the best model, for a batch with one or two axes."""
        from jaxfit.plots.comparisons import map_winners

        if unused:
            raise InputError(f"A map of a batch takes no {', '.join(unused)}.")
        return map_winners(self, ax)


def _describe(result: BatchResult, is_sound: np.ndarray) -> str:
    misnamed = np.count_nonzero(np.asarray(result.success) & ~is_sound)
    belied = [f"In {misnamed}, the fit belies its name."] if misnamed else []
    return " ".join([result._verdict(), *belied, *tally_doubts(result._lanes.flags)])


@np.errstate(all="ignore")
def _weigh(gaps: np.ndarray) -> np.ndarray:
    """Akaike's weights: exp(-gap / 2), as shares of their sum (Burnham and Anderson, 2002)."""
    likelihoods = np.nan_to_num(np.exp(-gaps / 2))
    return likelihoods / likelihoods.sum(0)
