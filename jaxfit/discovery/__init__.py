"""The search for a model's form."""
