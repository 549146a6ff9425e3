"""What is to be minimised: blocks of residuals, each with its likelihood, within bounds."""
