"""Models, their compiled versions and weights, and the calls that run them."""
