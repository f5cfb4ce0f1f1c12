"""onnxruntime's exception classes, where its clients import them from. Each is also a `FuselineError`."""

from fuseline.errors import FuselineError


class Fail(FuselineError):
    """An operator could not run on its operands, or a setting cannot be met."""


class InvalidArgument(FuselineError):
    """A feed or an output's name does not fit the model, or an index is out of range."""


class NoSuchFile(FuselineError):
    """There is no file at the model's path."""


class InvalidProtobuf(FuselineError):
    """The file is damaged, or is not a model."""


class InvalidGraph(FuselineError):
    """The model's graph breaks a rule."""


class NotImplemented(FuselineError):
    """The model uses something that Fuseline cannot compile."""


class ModelLoadCanceled(FuselineError):
    """The session's options have their load cancellation flag set."""


# Never raised here, but clients name them in `except` clauses.
class NoModel(FuselineError): ...


class EngineError(FuselineError): ...


class RuntimeException(FuselineError): ...


class ModelLoaded(FuselineError): ...


class EPFail(FuselineError): ...


class DeviceReset(FuselineError): ...


class ModelRequiresCompilation(FuselineError): ...


class NotFound(FuselineError): ...
