"""Graphs from torch.fx and torch.export: `.pt2` files, which are read without PyTorch, and live graph modules."""
