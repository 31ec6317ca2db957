"""Checks that every format needs. Readers leave the file's name out of their errors: `read_cloud` adds it."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager

from dm3d_plugin.errors import InputError

MAX_POINTS = 100_000_000


def check_limit(count: int, what: str = "points") -> None:
    if count > MAX_POINTS:
        raise InputError(f"it holds {count:,} {what}, and the limit is {MAX_POINTS:,}. Split it into tiles or thin it")


def check_complete(found: int, declared: int, what: str = "points") -> None:
    if found < declared:
        raise InputError(f"it is truncated: {declared:,} {what} are declared, but only {max(found, 0):,} are there")


def check_unchanged(count: int, columns: Mapping[str, Sized]) -> None:
    if any(len(column) != count for column in columns.values()):
        raise InputError("the input has changed since it was read, or these are not all of its points")


def check_padding(tail: bytes) -> None:
    """After the data that a binary file declares, there may only be padding."""
    if tail.strip(b"\0 \r\n"):
        raise InputError(
            "it goes on past the data that its header declares, so the header is wrong or the file damaged"
        )


@contextmanager
def decoding(format_name: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Around a call into a format's library, which may raise almost anything on a damaged file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, MemoryError, *passing)):
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"it is truncated, damaged or not in {format_name} format ({cause})") from error
