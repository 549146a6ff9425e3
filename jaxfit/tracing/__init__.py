"""From a Python function to a curve that can be evaluated, differentiated and compiled."""
