"""The errors that users can mend themselves."""

import errno

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """Bad data, weights, options or paths. The message names the cause, and the command line prints it alone."""


def lacks_room(error: BaseException | None) -> bool:
    """Whether a write failed on a full disk, a quota or a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in NO_ROOM
