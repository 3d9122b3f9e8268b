"""What differs between Linux, macOS and Windows. No other module asks which of them it runs on."""

import ctypes
import mmap
import os
import re
import shlex
import stat
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

WINDOWS = sys.platform == "win32"
LINUX = sys.platform == "linux"
FORKS = LINUX and hasattr(os, "fork")  # macOS has a fork too, but its own libraries crash in the child

HAS_MODES = not WINDOWS  # where there is only a read-only mark, and a file gets its folder's access list
SYNCS_READERS = not WINDOWS  # where fsync needs a handle that writes, which no folder has
MOVES_OPEN_FILES = not WINDOWS
MAPS_TAKE_DISK = WINDOWS  # a file is as large as its map, however little of that is used


# What Windows forbids in a name, what it drops from the end, and the place before the name of a device.
_UNFIT_ON_WINDOWS = re.compile(
    r'[\0-\x1f<>:"\\|?*\ud800-\udfff]|[. ]\Z|^(?=(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|\Z))',
    re.IGNORECASE,
)


def slashed(path: str | os.PathLike[str]) -> str:
    """Return a local path with `/` between its steps, and without the prefix that Windows gives a link's target."""
    if not WINDOWS:
        return os.fspath(path)
    text = os.fspath(path).replace("\\", "/")
    return re.sub(r"^//\?/(?=[A-Za-z]:)|(?<=^//)\?/UNC/", "", text)


def path_in_url(url: str) -> str:
    """Return the path that a file:// URL names."""
    path = slashed(url.removeprefix("file://"))
    if not WINDOWS:
        return path
    path = re.sub("^(localhost)?/(?=[A-Za-z]:)", "", path)
    return re.sub(r"^(?=\w[\w.-]*/)", "//", path)  # a host and its share


def fit_name(name: str) -> str:
    """Return one step of a path, with `_` for whatever this system would refuse, or take for something else."""
    if WINDOWS:
        return _UNFIT_ON_WINDOWS.sub("_", name)
    if not LINUX:  # macOS takes only UTF-8
        name = re.sub(r"[\ud800-\udfff]", "_", name)
    return name.replace("\0", "_")


def shell_line(words: Sequence[str]) -> str:
    """Return a command for this system's shell. On Windows, only double quotes suit both cmd and PowerShell."""
    if not WINDOWS:
        return shlex.join(words)
    return " ".join(map(_quoted_for_windows, words))


def _quoted_for_windows(word: str) -> str:
    if re.fullmatch(r"[\w./\\:=+-]+", word):
        return word
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'


def at_fork(**hooks: Callable[[], object]) -> None:
    """Do what `os.register_at_fork` does, where there is a fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def open_to_read(path: str | Path) -> int:
    """Return a descriptor that gives the file's bytes as they are."""
    return os.open(path, _READ_FLAGS)


def flush(descriptor: int) -> None:
    """Force an open file to disk. On Windows it must be open for writing."""
    if sys.platform == "darwin":
        with suppress(OSError):  # network disks have only fsync, which leaves the data in a drive's own cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    import filelock

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _INVALID_HANDLE = wintypes.HANDLE(-1).value
    _WRITE_DATA, _READ_ATTRIBUTES, _DELETE = 0x2, 0x80, 0x10000
    _SHARE_ALL = 7
    _OPEN_EXISTING = 3
    _BACKUP_SEMANTICS = 0x2000000  # opens folders too
    _ERROR_SHARING_VIOLATION, _ERROR_HANDLE_EOF = 32, 38
    _READ_FLAGS = os.O_RDONLY | os.O_BINARY

    @contextmanager
    def _opened(path: str | Path, access: int, sharing: int) -> Iterator[wintypes.HANDLE]:
        number = _kernel.CreateFileW(str(path), access, sharing, None, _OPEN_EXISTING, _BACKUP_SEMANTICS, None)
        if number == _INVALID_HANDLE:
            raise OSError(None, ctypes.FormatError(ctypes.get_last_error()), str(path), ctypes.get_last_error())
        try:
            yield wintypes.HANDLE(number)
        finally:
            _kernel.CloseHandle(wintypes.HANDLE(number))

    def _preadv(number: int, targets: Sequence[memoryview], offset: int) -> int:
        """Fill one target. The call itself names the offset, so threads share no position."""
        count = wintypes.DWORD()
        if targets[0].nbytes:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(number))
            start = ctypes.byref(ctypes.c_char.from_buffer(targets[0]))
            overlapped = (ctypes.c_uint64 * 4)(0, 0, offset, 0)
            is_read = _kernel.ReadFile(handle, start, int(targets[0].nbytes), ctypes.byref(count), overlapped)
            if not is_read and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
                raise ctypes.WinError(ctypes.get_last_error())
        return count.value

    def _pread(number: int, size: int, offset: int) -> bytes:
        target = memoryview(bytearray(size))
        return bytes(target[: _preadv(number, [target], offset)])

    at_offset = SimpleNamespace(pread=_pread, preadv=_preadv)

    def descriptor_limit() -> int:
        return 8192  # the C runtime's

    def changed_ns(path: str, status: os.stat_result) -> int:
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, whose fourth is the last change, in 100 ns since 1601
        with _opened(path, _READ_ATTRIBUTES, _SHARE_ALL) as handle:
            _kernel.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        if times[3]:
            return int(times[3]) * 100 - 11_644_473_600 * 10**9
        if stat.S_ISDIR(status.st_mode):  # FAT keeps no such time, and leaves a folder's others as they are
            return time.time_ns()
        return status.st_mtime_ns

    def is_held(path: Path) -> bool:
        try:  # a folder may be watched or listed, but not be a program's working folder
            with suppress(FileNotFoundError), _opened(path, _WRITE_DATA | _DELETE, _SHARE_ALL * path.is_dir()):
                pass
        except PermissionError as error:
            if error.winerror != _ERROR_SHARING_VIOLATION:  # as for a read-only file, which is never replaced
                raise
            return True
        return False

    is_mapped = is_held  # Python's map keeps a handle, which is also what protects the file

    def map_file(path: Path) -> NDArray[np.uint8]:
        with path.open("rb") as stream:
            return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    @contextmanager
    def locked(path: Path, *, wait: bool) -> Iterator[None]:
        lock = filelock.FileLock(path, thread_local=False)
        try:
            lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise BlockingIOError(f"{path} is locked") from None
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):  # the next holder has it open
                path.unlink()

    def private_temporary_folder() -> Path:
        path = Path(tempfile.gettempdir(), "anyrec-cache").resolve()
        if not path.is_relative_to(os.path.realpath(os.path.expanduser("~"))):  # which is closed to other users
            raise PermissionError("the folder for temporary files is not this user's own")
        path.mkdir(exist_ok=True)
        return path

else:
    import fcntl
    import resource

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _MAP_FAILED = ctypes.c_void_p(-1).value

    _READ_FLAGS = os.O_RDONLY

    at_offset = os  # has `pread` and `preadv`

    def descriptor_limit() -> int:
        """Return how many files this process may hold open."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY:
            return sys.maxsize
        return limit

    def changed_ns(path: str, status: os.stat_result) -> int:
        """Return when a file or folder last changed in any way. On Windows, `st_ctime` is when it was made."""
        return status.st_ctime_ns

    def is_held(path: Path) -> bool:
        """Tell whether a program has this open in a way that keeps it from being moved, replaced or removed."""
        return False

    def private_temporary_folder() -> Path:
        """Return a folder that only this user can write, since whoever can write an entry decides the samples."""
        for number in count():
            path = Path(tempfile.gettempdir(), f"anyrec-cache-{os.geteuid()}-{number}")
            with suppress(FileExistsError):
                path.mkdir(mode=0o700)
                break
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
                break
        return path

    class _Map:
        """The base of an array. It is unmapped when the last view is gone."""

        def __init__(self, address: int, size: int) -> None:
            self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
            weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def map_file(path: Path) -> NDArray[np.uint8]:
        """Map a file that is not empty, and return its bytes."""
        with path.open("rb") as stream:
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Linux keeps it for as long as the map
            size = os.fstat(stream.fileno()).st_size
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), 0)
        if address == _MAP_FAILED:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number), str(path))
        return np.asarray(_Map(address, size))

    def is_mapped(path: Path) -> bool:
        """Tell whether any process has the file from `map_file`, also one on another node."""
        try:
            with path.open("r+b") as stream:  # NFS gives exclusive locks only to writers
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def locked(path: Path, *, wait: bool) -> Iterator[None]:
        """Hold the lock file `path`, which is removed afterwards. Without `wait`, a taken lock is BlockingIOError."""
        operation = fcntl.LOCK_EX
        if not wait:
            operation |= fcntl.LOCK_NB
        while True:
            with _open_lock(path) as stream:
                fcntl.flock(stream, operation)
                is_current = False
                with suppress(FileNotFoundError):
                    is_current = os.path.samestat(os.fstat(stream.fileno()), path.stat())
                if is_current:
                    try:
                        yield
                    finally:
                        with suppress(OSError):
                            path.unlink()
                        fcntl.flock(stream, fcntl.LOCK_UN)  # a forked child would keep it otherwise
                    return

    def _open_lock(path: Path, tries: int = 5) -> BinaryIO:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("ab")
        except (FileExistsError, FileNotFoundError):  # as when the last holder removes the folder at this moment
            if tries == 1:
                raise
        return _open_lock(path, tries - 1)
