import logging
import signal

import pytest

from draftwood.launch.cli import main


@pytest.fixture
def draftwood(tiny_chat, capsys):
    """Runs the command in this process, on the tiny model. Gives its status, output and errors."""

    def run(command, *arguments):
        try:
            status = main(
                [command, "--model", tiny_chat, "--executor", "local", "--device", "cpu", *map(str, arguments)]
            )
        except SystemExit as exit:
            status = exit.code
        finally:
            logging.getLogger("draftwood").handlers.clear()
        return status, *capsys.readouterr()

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
