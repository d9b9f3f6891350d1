"""Every failure that a user can cause or mend. Each message gives the cause and the remedy."""


class TsubuError(Exception):
    """Base class. The commands print these as one line, with no traceback."""


class RequestError(TsubuError, ValueError):
    """An argument is malformed or past a limit."""

    def __init__(self, message: str, argument: str | None = None) -> None:
        super().__init__(message)
        self.argument = argument
        """The `Pipeline` argument at fault, such as "width", where there is one."""


class BundleError(TsubuError):
    """A bundle is missing or damaged."""


class NewerFormat(BundleError):
    """A later tsubu wrote the bundle."""


class BackendError(TsubuError):
    """A back end can't run here, or its results are wrong."""


class OutOfMemory(BackendError):
    """The machine, its GPU or a limit on the process has too little."""


class NumericalError(TsubuError):
    """A stage produced NaN or infinity."""


class Cancelled(TsubuError):
    """The step callback asked to stop."""
