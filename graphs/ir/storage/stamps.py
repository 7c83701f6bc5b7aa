"""When a file's size and times can stand for its contents, as they do in git's index. Otherwise it must be hashed."""

import hashlib
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")

IN_MEMORY = {b"tmpfs", b"devtmpfs", b"ramfs", b"hugetlbfs"}
"""These file systems write nothing back, so they never learn of a write through a memory map."""

ON_A_NETWORK = {b"nfs", b"nfs4", b"cifs", b"smb3"}
"""These refuse a lease whenever their server has not granted one, so their refusal tells nothing."""


def stamp_of(status: os.stat_result) -> str | None:
    """Returns what recognises a file without reading it. Its ctime is the part that no program can set back.

    Windows does not give that time, and a file system whose times are coarse, such as FAT, may not keep it.
    """
    if sys.platform == "win32" or not (status.st_ino and status.st_ctime_ns % 10**7):
        return None
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def times_show_writes(descriptor: int) -> bool:
    """Whether any write to the file from now on will change its stamp."""
    status = os.fstat(descriptor)
    if not stamp_of(status):
        return False
    file_system = _file_system(status.st_dev)
    return file_system not in IN_MEMORY and (file_system in ON_A_NETWORK or not _has_writer(descriptor))


def version_of(path: Path) -> str:
    """Returns text that changes whenever the file at this path does. Unlike a stamp, it outlasts a remount."""
    with path.open("rb") as file:
        if not times_show_writes(file.fileno()):
            return hashlib.file_digest(file, "sha256").hexdigest()
        status = os.fstat(file.fileno())
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _file_system(device: int) -> bytes | None:
    """Returns the type of the file system on a device. Only Linux tells."""
    with suppress(OSError):
        mount = rb"^\d+ \d+ %d:%d .* - (\S+) " % (os.major(device), os.minor(device))
        if found := re.search(mount, MOUNTS.read_bytes(), re.MULTILINE):
            return found[1]
    return None


def _has_writer(descriptor: int) -> bool:
    """Whether a process has the file open for writing. Only its first write to a mapped page changes the times.

    Linux tells, by refusing a lease for reading.
    """
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # A writer who came now would otherwise end us.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
