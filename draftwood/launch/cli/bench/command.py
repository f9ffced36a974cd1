"""Time our settings beside any OpenAI-compatible server, and write JSON, a table and a chart."""

import argparse
import contextlib
import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.files import read_text, require_lasting
from draftwood.core.requests.constraints import Constraint
from draftwood.core.requests.sampling import SamplingParams
from draftwood.launch.api.client import Client, open_engine
from draftwood.launch.cli.bench import report
from draftwood.launch.cli.bench.contenders import Contender, Ours, Peer
from draftwood.launch.cli.bench.measure import Level, Round, summarize, turns
from draftwood.launch.cli.bench.workload import WARM_UPS, Task, ask, judge, load_tasks
from draftwood.launch.cli.flags import (
    add_connect_flag,
    add_constraint_flags,
    constraint_fields,
    engine_settings,
    positive,
)

logger = logging.getLogger("draftwood")

_CASES = {  # name: (drafts, constrained)
    "plain": (False, False),
    "constrained": (False, True),
    "speculative": (True, False),
    "both": (True, True),
    "fixed": (True, False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--cases",
        nargs="+",
        choices=_CASES,
        help="With or without drafts and the constraint; `fixed` always takes the largest tree. Default: the rest.",
    )
    add("--peer", action="append", default=[], metavar="NAME=URL", help="Another server to time. Repeatable.")
    add("--peer-fields", default="{}", metavar="JSON", help="Added to each request to a peer, such as its model.")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="JSON lines with messages, prompt or turns. Default: eight of ours.",
    )
    add("--system", type=Path, metavar="FILE", help="A system prompt for all of them. It alone may come from a cache.")
    add("--max-prompt-chars", type=positive, metavar="N", help="Keep only prompts shorter than this.")
    add("--every", type=positive, default=1, metavar="N", help="Then keep every N-th.")
    add("--concurrency", type=positive, nargs="+", default=[], metavar="N", help="Requests in flight. Default: 1.")
    add("--request-rate", type=float, nargs="+", default=[], metavar="R", help="Requests that arrive each second.")
    add("--rounds", type=positive, default=3, metavar="N", help="Figures are medians over them. Default: 3.")
    add("--max-tokens", type=positive, default=96, metavar="N", help="Default: 96.")
    add("--temperature", type=float, default=0.0, metavar="T", help="Default: 0.")
    add("--seed", type=int, default=0, metavar="N", help="Default: 0.")
    add("--output", type=Path, default=Path("bench.json"), metavar="FILE", help="The chart goes beside it, as a PNG.")
    add_connect_flag(parser)
    add_constraint_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    settings, constraint = engine_settings(arguments), constraint_fields(arguments)
    fields = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "seed")}
    params = SamplingParams.from_fields(fields | constraint)
    usual = [case for case in _CASES if case != "fixed" and (constraint or not _CASES[case][1])]
    cases = list(dict.fromkeys(arguments.cases or usual))
    if not all(0 < rate < math.inf for rate in arguments.request_rate):
        raise ConfigError("--request-rate takes requests a second, above 0.")
    levels = [*map(Level, arguments.concurrency), *(Level(None, rate) for rate in arguments.request_rate)] or [Level(1)]
    if not constraint and any(_CASES[case][1] for case in cases):
        raise ConfigError("The cases constrained and both need --json-schema, --regex or --ebnf.")
    system = read_text(arguments.system, "--system") if arguments.system else None
    tasks = [task.after(system) for task in load_tasks(arguments.prompts, arguments.max_prompt_chars, arguments.every)]
    warm_ups = [ask(text).after(system) for text in WARM_UPS]
    output: Path = arguments.output
    require_lasting(output, "--output")
    if output.is_dir() or output.suffix == ".png" or not os.access(output.parent, os.W_OK):
        raise ConfigError(f"Cannot write {output}; give --output a JSON file in a folder that exists.")

    contenders = _peers(arguments.peer, arguments.peer_fields, params.constraint)
    for peer in contenders.values():  # Also finds a wrong URL before our weights load.
        peer.answer(warm_ups[0], fields)
    if not any(_CASES[case][0] for case in cases):
        settings |= {"speculative_algorithm": "NONE", "speculative_learn": None}
    # Rounds repeat their prompts, which a prefix cache would answer.
    settings["disable_radix_cache"] = system is None or settings.get("disable_radix_cache", False)
    with open_engine(arguments.connect, settings) as engine, _leaving_speculation(engine) as is_fixed:
        # What two unlike questions share is the system prompt.
        shared = [engine.chat(task.messages, max_tokens=1, **constraint).cached_tokens for task in warm_ups][-1] * bool(
            system
        )
        for case in cases:
            drafts, constrained = _CASES[case]
            switches = {"enabled": drafts, "fixed_budget": is_fixed or case == "fixed"}
            contenders[case] = Ours(
                engine, switches, {"max_cached_tokens": shared, **(constraint if constrained else {})}
            )
            Round().run(contenders[case], warm_ups[:1], fields, Level(1))
        results = [
            {"contender": name, **level._asdict(), **summarize(rounds, judge(params.constraint))}
            for level in dict.fromkeys(levels)
            for name, rounds in _measure(contenders, level.fill(tasks), fields, level, arguments.rounds).items()
        ]
        workers = list(report.processes(engine.stats()))

    settings = {
        name: value
        for name, value in vars(engine.config.without_secrets()).items()
        if value != getattr(EngineConfig, name)
    }
    setup = {"machine": report.machine(), "settings": settings, "sampling": fields | constraint, "prompts": len(tasks)}
    output.write_text(json.dumps(setup | {"results": results, "processes": workers}, indent=2) + "\n")
    print(report.table(results), *report.break_even(results), sep="\n")
    report.chart(results, engine.config.model, output.with_suffix(".png"))
    for name in {
        result["contender"]
        for result in results
        if result["cached_tokens"] > (shared + PAGE_SIZE * bool(system)) * max(len(tasks), result["concurrency"] or 0)
    }:
        logger.warning(f"{name} answered parts of prompts from its cache; switch that off for a fair comparison.")
    print(f"Wrote {output} and {output.with_suffix('.png')}.", file=sys.stderr)
    return 0


@contextlib.contextmanager
def _leaving_speculation(engine: Client) -> Iterator[bool]:
    """As it was found, since the engine may run on. Gives whether its budget is fixed."""
    stats = engine.stats()
    try:
        yield stats["fixed_budget"]
    finally:
        engine.set_speculation(enabled=stats["drafting"] != "switched off", fixed_budget=stats["fixed_budget"])


def _peers(specs: list[str], fields_text: str, constraint: Constraint | None) -> dict[str, Contender]:
    try:
        fields = {**json.loads(fields_text)}
    except (ValueError, TypeError):
        raise ConfigError("""--peer-fields must be a JSON object, such as '{"model": "name"}'.""") from None
    if constraint and constraint.kind == "json_schema":
        schema = {"name": "answer", "schema": json.loads(constraint.text)}
        fields = {"response_format": {"type": "json_schema", "json_schema": schema}} | fields
    elif constraint:
        fields = {constraint.kind: constraint.text} | fields
    peers: dict[str, Contender] = {}
    for spec in specs:
        name, url = spec.split("=", 1) if "=" in spec.partition("://")[0] else (spec, spec)
        if name in peers or name in _CASES:
            raise ConfigError(f"Two contenders are named {name}; give each --peer a name of its own.")
        peers[name] = Peer(url, fields)
    return peers


def _measure(
    contenders: dict[str, Contender], tasks: list[Task], fields: dict[str, Any], level: Level, rounds: int
) -> dict[str, list[Round]]:
    measured = {name: [Round() for _ in range(rounds)] for name in contenders}
    with tqdm(total=rounds * len(tasks) * len(contenders), desc=report.load_of(level._asdict()), disable=None) as bar:
        for number in range(rounds):
            for name, portion in turns(list(contenders), tasks, level, number):
                measured[name][number].run(contenders[name], portion, fields, level)
                bar.update(len(portion))
    return measured
