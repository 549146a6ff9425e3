"""Starts for a problem, read from its data and its model."""
