"""The host interpreter: it runs what is not one native call, between partitions that are."""
