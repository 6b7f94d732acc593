"""The exceptions, and the statuses of drover.h that they stand for."""

import enum


class Status(enum.IntEnum):
    OK = 0
    INVALID = 1
    USAGE = 2
    FATAL = 3
    FAILED = 4
    PEER = 5
    STOPPED = 6
    FORKED = 7
    INTERNAL = 8


class Error(RuntimeError):
    """A failure in Drover."""

    __module__ = "drover"
    _status = Status.FAILED
    _from_library = False


class UsageError(Error):
    """A mistake in the script or its settings. The launcher does not restart a job that ends with one."""

    __module__ = "drover"
    _status = Status.USAGE


class PeerError(Error):
    """Another rank failed or left. Let it end the script, and the launcher restarts the job."""

    __module__ = "drover"
    _status = Status.PEER


class Stopped(SystemExit):
    """The job was asked to stop. Its code is 128 + the signal."""

    __module__ = "drover"


def error_of(status: int, message: str) -> Error:
    kinds: dict[int, type[Error]] = {
        Status.INVALID: UsageError,
        Status.USAGE: UsageError,
        Status.FORKED: UsageError,
        Status.PEER: PeerError,
    }
    error = kinds.get(status, Error)(message)
    error._status, error._from_library = Status(status), status != Status.INVALID
    return error
