"""Matplotlib figures. Each function draws on the `ax` that it is given, or makes its own."""
