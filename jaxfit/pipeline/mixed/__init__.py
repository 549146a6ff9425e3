"""Mixed effects: a population of curves, fitted by its marginal likelihood."""
