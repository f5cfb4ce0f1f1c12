"""The route of a model that has `passes`: profile a call, let the passes edit its graph, and run that."""
