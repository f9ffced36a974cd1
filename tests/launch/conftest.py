import pytest

from tests.support.engines import run_command


@pytest.fixture
def draftwood(tiny_chat, capsys):
    """Runs the command in this process, on the tiny model. Gives its status, output and errors."""

    def run(command, *arguments):
        status = run_command(command, "--model", tiny_chat, "--executor", "local", "--device", "cpu", *arguments)
        return status, *capsys.readouterr()

    return run
