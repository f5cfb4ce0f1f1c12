"""The primitives: pure, fully typed operations, a file per family. Importing the package registers them."""

from fuseline.prims import contractions, control, elementwise, indexing, movement, reductions, sources, trees
