"""The accept length that a light drafter keeps, on SmolLM2-360M's own answers: python -m benchmarks.light_drafter

Each drafter is replayed on the same recorded answers, without n-grams, starting from a head that has seen no text.
SmolLM2 has no experts, so a drafter's MLPs stand in for them. It runs on a CPU.
"""

import argparse
import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.gpu_step import print_table
from draftwood.core.config import EngineConfig
from draftwood.drafters.light.compression import Compression
from draftwood.drafters.light.text_rows import TextRows
from draftwood.drafters.training.recordings import Recordings
from draftwood.kernels.stacks import Coding
from draftwood.launch.cli.bench.workload import ask, load_tasks
from draftwood.launch.cli.distill.recording import Prompts, record
from draftwood.launch.cli.offline import Offline
from draftwood.models.loading.rounded import RoundedWeights

DRAFTERS = {"STANDALONE": "HuggingFaceTB/SmolLM2-135M-Instruct", "EAGLE3": None, "DSPARK": None}  # None: the bundled.
OTHER_SCRIPTS = [
    "Расскажи по-русски, почему зимой идёт снег.",
    "Напиши короткое письмо другу о поездке на море.",  # noqa: RUF001
    "Объясни, как приготовить суп из овощей.",
    "Що таке бібліотека і навіщо вона потрібна?",  # noqa: RUF001
    "Γράψε μια μικρή ιστορία για έναν ψαρά.",  # noqa: RUF001
    "Εξήγησε γιατί ο ουρανός είναι μπλε.",  # noqa: RUF001
    "请用中文介绍一下长城的历史。",
    "请写一段话，说明为什么要多读书。",  # noqa: RUF001
    "日本の四季について説明してください。",
    "おいしいお茶の入れ方を教えてください。",
    "اكتب فقرة قصيرة عن أهمية الماء.",
    "한국의 전통 음식을 소개해 주세요.",
]


def mlps_in_4_bits():
    def matrix(weights, module, shape, others=RoundedWeights.matrix):
        if ".mlp." not in module:
            return others(weights, module, shape)
        return weights._kernels.quantize(weights._source.matrix(module, shape), Coding.INT4)

    return mock.patch.object(RoundedWeights, "matrix", matrix)


def no_refills():
    return mock.patch.object(TextRows, "follow", return_value=None)


# Whether it quantizes, and what else is changed. The first two matter only to a drafter with a whole vocabulary.
VARIANTS = {
    "cut head, never refilled": (False, no_refills),
    "cut head": (False, contextlib.nullcontext),
    "8 bits (the default)": (True, contextlib.nullcontext),
    "MLPs in 4 bits": (True, mlps_in_4_bits),
}


def answers_to(tasks, folder, taps, offline, settings, arguments):
    (prompts := folder.with_suffix(".jsonl")).write_text(
        "".join(json.dumps({"messages": t.messages}) + "\n" for t in tasks)
    )
    recordings = Recordings.open(folder, offline.config.model, taps or [0])
    wanted = Prompts(prompts, arguments.max_tokens, arguments.temperature)
    record(wanted, recordings, offline.target.architecture.hidden_size, settings, None)
    return recordings


def describe(recordings):
    loaded = [recordings.load(path, ()) for path in recordings.paths()]
    tokens = [token for each in loaded for token in each.tokens[each.num_prompt_tokens :].tolist()]
    rare = sum(token >= Compression.common_tokens for token in tokens) / len(tokens)
    return f"{len(loaded)} answers, {len(tokens):,} tokens, {rare:.1%} of them rare"


def compare(offline, spec, recordings):
    whole = offline.replay(replace(spec, compression=None), recordings, recordings.paths()).accept_length
    cells = [spec.name, f"{whole:.3f}"]
    for quantizes, change in VARIANTS.values():
        if spec.taps and not quantizes:  # The bundled ones were trained on a reduced vocabulary.
            cells.append("")
            continue
        with change():
            light = replace(spec, compression=replace(spec.compression, quantizes=quantizes))
            cells.append(f"{offline.replay(light, recordings, recordings.paths()).accept_length / whole:.1%}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=[*DRAFTERS])
    parser.add_argument("--prompts", type=Path, help="In place of the built-in English ones.")
    parser.add_argument("--max-prompt-chars", type=int)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.7, help="At 0 it repeats itself in other scripts.")
    parser.add_argument("--cpu-threads", type=int)
    parser.add_argument("--recordings", type=Path, help="A folder that keeps the answers for another run.")
    arguments = parser.parse_args()
    settings = {"device": "cpu", "executor": "local", "cpu_threads": arguments.cpu_threads, "log_level": "warning"}
    offline = Offline(EngineConfig(**settings))
    specs = [
        offline.drafter(speculative_algorithm=name, speculative_draft_model_path=DRAFTERS[name])
        for name in arguments.drafters
    ]
    texts = {
        "English": load_tasks(arguments.prompts, arguments.max_prompt_chars, arguments.every),
        "Other scripts": [*map(ask, OTHER_SCRIPTS)],
    }
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.recordings or Path(temporary)).mkdir(exist_ok=True)
        for name, tasks in texts.items():
            taps = [tap for spec in specs for tap in spec.taps]
            recordings = answers_to(tasks, folder / name, taps, offline, settings, arguments)
            rows = [compare(offline, spec, recordings) for spec in specs]
            print_table([f"{name}: {describe(recordings)}", "Accept length as stored", *VARIANTS], rows)


if __name__ == "__main__":
    main()
