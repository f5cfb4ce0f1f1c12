"""Streams: a model with the state that it passes from one call to the next."""
