"""The error that users can mend themselves."""


class InputError(ValueError):
    """Bad data, weights, options or paths. The message names the cause, and the command line prints it alone."""
