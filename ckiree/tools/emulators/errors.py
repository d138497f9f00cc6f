"""What ends an emulation."""

from ckiree.errors import DeviceError


class EmulationError(DeviceError):
    """A kernel breaks a rule of the hardware, or uses something that is not modelled."""
