"""Passes over graphs, a file for each. `pipeline` gives their order."""
