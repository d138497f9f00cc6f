"""The errors that a user can cause. Every message is one line."""

import re

INSTALL_ADVICE = "in ckiree's checkout, run pip install '.[bench]'"  # No index has the package.


class CkireeError(Exception):
    """The base of every error below."""


class ArgumentError(CkireeError, ValueError):
    """A shape, option, file or target breaks a rule."""


class DTypeError(CkireeError, TypeError):
    """An element type, or the kind of an argument, is wrong."""


class TileError(ArgumentError):
    """A tile breaks one of CK's rules, or does not fit the target."""


class CompileError(CkireeError, ValueError):
    """A module does not parse, or IREE cannot compile it."""


class DeviceError(CkireeError, RuntimeError):
    """The device is absent, or failed to run a kernel."""


def first_line(error: BaseException) -> str:
    """An error's cause, without the source location and the stack that IREE adds."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"\S+\.(?:c|cc|h):\d+: ", "", line)[:300] or type(error).__name__


def one_line(error: BaseException) -> str:
    """Any error as the command line shows it."""
    return str(error) if isinstance(error, CkireeError) else f"{type(error).__name__}: {first_line(error)}"
