"""Defines the errors that anyrec raises. Each also derives from the fitting built-in."""

from anyrec.redaction import redacted, url_name


class Error(Exception):
    """Every anyrec error derives from this one, and from the fitting built-in.

    Args:
        message: What went wrong, where, and what to do next. URLs in it lose their credentials.

    Example:
        >>> try:
        ...     anyrec.open("missing.lmdb")
        ... except anyrec.Error as error:
        ...     isinstance(error, FileNotFoundError)
        True
    """

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class UsageError(Error, ValueError):
    """The call or command asks for something that cannot be done."""


class DataError(Error, ValueError):
    """The data is damaged, inconsistent or past a limit."""


class FormatError(DataError):
    """The file is of no known format, or its dialect cannot be told."""


class RefusedError(DataError):
    """Reading the value needs the caller's word: to run its code, or on how it is meant."""


class StorageError(Error, OSError):
    """A disk or server failed, or a file changed while it was in use."""


class NotFoundError(StorageError, FileNotFoundError):
    """Nothing is at the path."""


class DeniedError(StorageError, PermissionError):
    """The server refuses these credentials."""


class ExistsError(UsageError, FileExistsError):
    """The destination exists, and replacing it was not asked for."""


class WorkerError(Error, RuntimeError):
    """A loader's worker process has died, or raised an exception that cannot be passed on."""


class OutOfRangeError(Error, IndexError):
    """No sample has this position."""


class PositionTypeError(Error, TypeError):
    """A position is not an int."""


class MissingKeyError(Error, KeyError):
    """No sample, or more than one, has this key."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the sentence in quotes


def with_location(error: Exception, where: str) -> Error:
    """Return the error again, led by the place where it arose."""
    if isinstance(error, Error):
        return type(error)(f"{where}: {error}")
    return DataError(f"{where}: cannot be decoded ({type(error).__name__}: {error})")


class wrap_parse_errors:
    """Reports whatever a parser raises on bad bytes as a DataError. As a class, it is cheap enough for each record."""

    __slots__ = ("_what",)

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, Error):
            raise DataError(f"{self._what} is damaged or cut short ({type(error).__name__}: {error})") from error


class wrap_os_errors:
    """Reports the operating system's errors as ours."""

    __slots__ = ("_name",)

    def __init__(self, name: object) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, OSError) or isinstance(error, Error):
            return
        name = url_name(error.filename or self._name)
        if isinstance(error, FileNotFoundError):
            raise NotFoundError(f"{name}: no such file or folder; check the path") from error
        raise StorageError(f"{name}: {error.strerror or error}") from error
