"""The arithmetic of `ai.onnx.ml`, and TfIdfVectorizer. Importing the package registers them.

Where the standard leaves a case open, these do as onnxruntime does. Strings and maps are in `ops.strings`.
"""

from fuseline.ops import strings
from fuseline.ops.ml import categories, features, linear, svm, trees

__all__ = ["categories", "features", "linear", "strings", "svm", "trees"]
