"""Generators of the code that stands in a C library where CPython and `cpu/launch/executable.py` stand in Python."""
