"""NumPy's work on the values of weights. It imports none of the compiler, so a recipe can be followed without that."""
