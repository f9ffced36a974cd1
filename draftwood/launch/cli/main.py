"""The `draftwood` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from draftwood.core.config import GivenSettings
from draftwood.core.errors import ConfigError, DraftwoodError, RequestError
from draftwood.core.version import __version__
from draftwood.launch.api.logs import log_to_stderr
from draftwood.launch.cli import generate, serve
from draftwood.launch.cli.bench import command as bench
from draftwood.launch.cli.config_file import ConfigFile, read_config
from draftwood.launch.cli.distill import command as distill
from draftwood.launch.cli.doctor import command as doctor
from draftwood.launch.cli.flags import add_config_flag, describe_settings
from draftwood.launch.cli.foreign_flags import sift
from draftwood.launch.cli.plan import command as plan
from draftwood.launch.cli.terminal import harmless

_COMMANDS = {"generate": generate, "serve": serve, "bench": bench, "distill": distill, "plan": plan, "doctor": doctor}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print every flag first."""
        self.exit(2, f"draftwood: {message}; see `{self.prog} --help`.\n")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The command's own flags, the engine's as `settings`, and the file of --config as `config`."""
    parser = _Parser(prog="draftwood", description="Serve a language model with speculative token trees.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    given = GivenSettings()
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        add_config_flag(command)
        if words and words[0] == name:
            takes_lists = module is serve and serve.names_model(words[1:])
            words, given = sift(words, command._option_string_actions, takes_lists=takes_lists)
            describe_settings(command)
    arguments = parser.parse_args(words)
    arguments.config = read_config(arguments.config_path) if arguments.config_path else ConfigFile()
    arguments.settings = given.values
    given.warn()
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 2 for a user's mistake, 1 for a failure, and 130 for an interruption."""
    words = sys.argv[1:] if argv is None else argv
    log_to_stderr(is_stamped="serve" in words[:1])
    # Ray passes on its processes' logs. It would colour them, and drop those that differ only in their numbers.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if not sys.stderr.isatty():
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so the cluster is stopped.
    try:
        arguments = parse(words)
        # Status lines would break into a streamed answer or a progress bar.
        logs_a_job = getattr(arguments, "input", None) and not sys.stderr.isatty()
        log_to_stderr(is_stamped=bool(logs_a_job))
        logging.getLogger("draftwood.status").disabled = not (arguments.command == "serve" or logs_a_job)
        return _COMMANDS[arguments.command].run(arguments)
    except DraftwoodError as error:
        print(harmless(f"draftwood: {error}", sys.stderr), file=sys.stderr)
        return 2 if isinstance(error, ConfigError | RequestError) else 1
    except KeyboardInterrupt:
        print("\ndraftwood: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As in `draftwood generate | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
