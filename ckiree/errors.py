"""The errors that a user can cause. Every message is one line."""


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
