import signal
import sys
import time

import pytest

from dm3d_plugin.cli import config, main


class Destructor:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


def test_a_signal_that_lands_in_a_destructor_still_stops_the_command(monkeypatch, capsys):
    def run(_):
        Destructor(lambda: signal.raise_signal(signal.SIGTERM))
        for _ in range(3000):
            time.sleep(0.01)

    monkeypatch.setattr(config, "run", run)
    assert main(["config"]) == 130 and "Interrupted" in capsys.readouterr().err


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_other_errors_in_destructors_are_reported_as_before(monkeypatch, error):
    def fail():
        raise error

    seen, handler = [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(sys, "unraisablehook", hook := lambda dropped: seen.append(dropped.exc_type))
    monkeypatch.setattr(config, "run", lambda _: Destructor(fail) and None)
    assert main(["config"]) == 0 and seen == [error]
    assert (sys.unraisablehook, signal.getsignal(signal.SIGTERM)) == (hook, handler)
