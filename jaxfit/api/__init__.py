"""The public calls and their results: thin, with names and tables."""
