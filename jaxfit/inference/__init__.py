"""What can be learnt from a fit: statistics, intervals and checks."""
