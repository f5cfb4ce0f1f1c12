"""From a source graph of any format to primitives."""
