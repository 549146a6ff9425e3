"""Precision, compilation, tiles, threads and devices."""
