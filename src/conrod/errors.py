"""The exceptions that Conrod raises."""


class ConrodError(Exception):
    """The base of every error that Conrod raises on purpose."""


class ModelError(ConrodError):
    """The model cannot be read, or what it says is not valid."""


class UnsupportedError(ConrodError):
    """The model or option is valid, but Conrod cannot run it."""


class InputError(ConrodError):
    """An argument does not fit the model: a name, type, rank, size or index is wrong."""


class DeviceError(ConrodError):
    """The device is missing, has failed, or has run out of memory."""


class Cancelled(ConrodError):
    """A run was stopped by its timeout or its cancel event."""
