"""Accept length after a pause, against a run that never paused: python -m benchmarks.resuming

The budget is fixed and n-grams are left out, so that only the draft model's knowledge of the text differs.
"""

from pathlib import Path

import draftwood
from benchmarks.common import FIELDS, read_tasks

SYSTEM = (Path(__file__).parents[1] / "examples/handbook/system.md").read_text()
PAUSED_TOKENS = 32
SETTINGS = {"speculative_fixed_budget": True, "disable_ngram_merge": True, "speculative_num_draft_tokens": 6}


def runs(engine, messages, skipped):
    """The lengths of the runs after so many tokens, from which on drafting is on."""
    found, count = [], 0
    for delta in engine.stream(messages, **FIELDS):
        found += [len(delta.token_ids)] * (count > skipped + 2 * bool(skipped))  # A step or two are under way.
        if count <= skipped < count + len(delta.token_ids):
            engine.set_speculation(enabled=True)
        count += len(delta.token_ids)
    return found


def accept_lengths(tasks, pauses):
    with draftwood.Engine(**SETTINGS) as engine:
        resumed = []
        for task in tasks:
            engine.set_speculation(enabled=not pauses)
            resumed += runs(engine, task.messages, PAUSED_TOKENS)
        engine.set_speculation(enabled=not pauses)
        engine.chat([{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hello."}], max_tokens=1)
        engine.set_speculation(enabled=True)
        cached = [length for task in tasks for length in runs(engine, task.after(SYSTEM).messages, 0)]
    return [sum(lengths) / len(lengths) for lengths in (resumed, cached)]


if __name__ == "__main__":
    chosen = read_tasks(__doc__)
    names = "In mid-answer", "On a system prompt cached meanwhile"
    for name, steady, paused in zip(names, accept_lengths(chosen, False), accept_lengths(chosen, True), strict=True):
        print(f"{name}: {paused:.2f} against {steady:.2f}, {paused / steady:.2f}x")
