"""How long a GPU would wait for the host between two passes: python -m benchmarks.host_time

The engine is real and runs on Ray, with a tokenizer and streams. Its models are the stand-ins of `stand_ins.py`. The
draft model's own time is left out.
"""

import argparse
import asyncio
import itertools
import json
import tempfile
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.stand_ins import DRAFT_SECONDS, TOKEN, WIDTH, AbsentDrafter, AbsentTarget
from draftwood import EngineConfig
from draftwood.cluster.ray_runtime.ray_cluster import connected
from draftwood.drafters.lookup.drafter import LookupSpec
from draftwood.drafters.lookup.merged import MergedSpec
from draftwood.models.base import Architecture
from tests.support.engines import start
from tests.support.launches import BIG

SHAPE = {"name": "STAND-IN", "tree_size": 16, "depth": 4, "width": 4}
OWN_TOKENS = 1000  # Of each prompt. The requests share what comes before.
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
ITEM = {"name": {"type": "string", "maxLength": 80}, "kind": {"enum": ["file", "folder"]}, "size": {"type": "boolean"}}
SCHEMA = {"type": "array", "minItems": 100, "items": {"type": "object", "properties": ITEM, "required": [*ITEM]}}
CASES = {  # Requests, whether they draft, and their fields.
    "1 plain": (1, False, {}),
    "64 plain": (64, False, {}),
    "1 trees": (1, True, {}),
    "64 trees": (64, True, {}),
    "64 trees, penalties": (64, True, PENALTIES),
    "64 plain, schema": (64, False, {"json_schema": SCHEMA}),
    "64 trees, schema": (64, True, {"json_schema": SCHEMA}),
}


async def decode(engine, requests: int, tokens: int, context: int, own: dict) -> None:
    async def stream(number: int) -> None:
        prompt = [*[TOKEN] * (context - OWN_TOKENS), number, *[TOKEN] * (OWN_TOKENS - 1)]
        async for _ in engine.astream(prompt, max_tokens=tokens, temperature=0.7, seed=number, **own):
            pass

    await asyncio.gather(*map(stream, range(requests)))


def measure(name: str, has_model: bool, folder: Path, arguments: argparse.Namespace) -> None:
    (folder / "config.json").write_text(json.dumps(BIG[name]))
    log = folder / "gaps"
    longest = max(BIG[name]["text_config"]["max_position_embeddings"], max(arguments.contexts) + 5 * arguments.steps)

    def hollow_out(resolved):
        real = {each.name: getattr(resolved.target.architecture, each.name) for each in fields(Architecture)}
        drafter = LookupSpec(**SHAPE)
        if has_model:
            model = AbsentDrafter(**SHAPE, taps=(1,), dtype=torch.float32, vocab_size=real["vocab_size"])
            drafter = MergedSpec(**SHAPE, taps=model.taps, dtype=model.dtype, model=model)
        target = replace(resolved.target, architecture=AbsentTarget(log=log, **real | {"hidden_size": WIDTH}))
        return replace(resolved, target=target, drafter=drafter, context_length=longest)

    settings = {"executor": "ray", "load_format": "dummy", "tokenizer_path": EngineConfig.model, "cpu_threads": 1}
    settings |= {"tp_size": arguments.tp_size, "max_running_requests": 64, "trace_file": arguments.trace_file}
    with start(folder, edit=hollow_out, chunked_prefill_size=1 << 16, log_level="warning", **settings) as engine:
        for case, context in itertools.product(arguments.cases, arguments.contexts):
            requests, drafts, own = CASES[case]
            engine.set_speculation(enabled=drafts)
            engine.flush_cache()
            log.write_text("")
            tokens = arguments.steps * (5 if drafts and "json_schema" not in own else 1)
            own = own if "json_schema" in own else own | {"ignore_eos": True}
            asyncio.run(decode(engine, requests, tokens, context, own))
            assert not drafts or engine.stats()["drafting"] == "on"
            gaps = 1e3 * (np.array(log.read_text().split(), float)[1:] - DRAFT_SECONDS * (drafts and has_model))
            figures = (f"{figure:.2f}" for figure in np.percentile(gaps, [50, 90]))
            print(name, "model and n-grams" if has_model else "n-grams", case, context, *figures, sep=" | ", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp-size", type=int, default=1, help="Each rank needs a core of its own.")
    parser.add_argument("--models", nargs="+", choices=BIG, default=BIG)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--contexts", nargs="+", type=int, default=[OWN_TOKENS], help="Tokens in each prompt.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--trace-file", help="Of the last engine.")
    arguments = parser.parse_args(argv)
    print("target | drafter | requests | context | median ms | 90th percentile")
    with connected(None, gpus=0):
        for name in arguments.models:
            for has_model in False, True:
                with tempfile.TemporaryDirectory() as scratch:
                    measure(name, has_model, Path(scratch), arguments)


if __name__ == "__main__":
    main()
