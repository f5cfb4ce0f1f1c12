"""The Caffe2 operators of ranking models. Importing the package registers them."""

from fuseline.ops.caffe2 import dense, sparse

__all__ = ["dense", "sparse"]
