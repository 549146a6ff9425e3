"""The ways to run a solver on a problem, and the one choice among them."""
