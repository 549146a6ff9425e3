"""The course of every fit: start, solve, judge and check."""
