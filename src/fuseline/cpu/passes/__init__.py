"""The passes that shape a graph for a CPU."""
