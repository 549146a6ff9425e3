"""Curves that are fitted together, with some parameters in common."""
