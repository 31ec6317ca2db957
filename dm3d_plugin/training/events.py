"""TensorBoard's event file, for both engines."""

import threading

from torch.utils.tensorboard import SummaryWriter


class EventWriter(SummaryWriter):
    """On a full disk, the next call raises the error. Pointcept's writer, tensorboardX, would wait for ever."""

    def __enter__(self) -> "EventWriter":
        self.outer_hook, threading.excepthook = threading.excepthook, self._report
        return self

    def __exit__(self, *details: object) -> None:
        try:
            self.close()
        finally:
            threading.excepthook = self.outer_hook

    def _report(self, failure: threading.ExceptHookArgs) -> None:
        """The writer's thread would also print the error, with a traceback."""
        if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            self.outer_hook(failure)
