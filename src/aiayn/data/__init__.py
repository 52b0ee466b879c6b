"""Parallel text, from wherever it is kept to the batch of each step."""
