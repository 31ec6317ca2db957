"""Makes SIGTERM stop a command as Ctrl-C does, and keeps either from being lost."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS_TO_REPEAT = 0.05


@contextmanager
def interruptible() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that lands in a destructor or a weak reference's callback. It is sent again."""

    def repeat_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            threading.Timer(SECONDS_TO_REPEAT, _thread.interrupt_main, [signal.SIGTERM]).start()
        else:
            previous_hook(dropped)

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    previous_hook, sys.unraisablehook = sys.unraisablehook, repeat_interrupt
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        sys.unraisablehook = previous_hook
