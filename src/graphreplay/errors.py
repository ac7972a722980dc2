"""The errors and the warning that graphreplay raises."""


class GraphError(RuntimeError):
    """Base class of graphreplay's errors."""


class CaptureError(GraphError):
    """Work could not be captured."""


class InputError(GraphError, ValueError):
    """An option or an argument is not acceptable."""


class UnsupportedError(GraphError):
    """This machine cannot run CUDA graphs."""


class FallbackWarning(UserWarning):
    """A graphed function runs plainly."""
