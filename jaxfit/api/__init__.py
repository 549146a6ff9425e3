"""The public calls: their signatures and docstrings."""
