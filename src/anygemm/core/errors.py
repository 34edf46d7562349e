"""The exceptions that anygemm raises."""


class AnygemmError(RuntimeError):
    """The base of every error that anygemm raises."""


class ArgumentError(AnygemmError, ValueError):
    """A call was refused before anything was written."""


class SlowPathError(AnygemmError):
    """Strict mode refused a call that would miss its device's tuned path."""


class KernelError(AnygemmError):
    """A kernel could not be compiled, loaded or launched."""


def bad_argument(operation: str, argument: str, expected: str, actual: object) -> ArgumentError:
    return ArgumentError(f"{operation}: expected {argument} to {expected}, got {actual}")
