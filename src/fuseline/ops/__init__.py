"""Operators as functions over primitives: the composites, then a package for each source domain."""
