"""From a function or formula to a traced curve."""
