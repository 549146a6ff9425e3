"""From checked input to a judged fit: starts, solvers and verdicts."""
