"""The rules of the simplifier, a file per family. Each lists its own in `RULES`."""
