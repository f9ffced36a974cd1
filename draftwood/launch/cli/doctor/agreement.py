"""Tells a bad drafter from a wrong setting: the target answers once, and the drafter is replayed on those answers."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftwood.core.errors import ConfigError
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.tapped import TappedSpec
from draftwood.drafters.training.recordings import Recordings, layer_ids
from draftwood.drafters.training.replay import Agreement
from draftwood.launch.cli.distill.recording import Prompts, record
from draftwood.launch.cli.offline import Offline

_MARGIN = 0.02  # Of agreement at depth 1, below which two numberings count as alike.
_POOR = 0.25


def report_agreement(offline: Offline, prompts: Prompts, settings: Mapping[str, Any]) -> None:
    if (spec := offline.drafter()) is None:
        raise ConfigError("There is no drafter to compare; drop --speculative-algorithm NONE, or --prompts.")
    target, specs = offline.target.architecture, [spec]
    if isinstance(spec, TappedSpec):  # The embedding has no layer before it, and the last layer none after.
        shifted = (min(max(tap + spec.format.other_numbering, 0), target.num_layers) for tap in spec.taps)
        specs.append(replace(spec, taps=tuple(shifted)))
    with tempfile.TemporaryDirectory(prefix="draftwood-") as folder:
        recordings = Recordings.open(Path(folder), "", [tap for each in specs for tap in each.taps] or [0])
        record(prompts, recordings, target.hidden_size, settings, None)
        chains = [offline.replay(replace(each, width=1), recordings, recordings.paths()) for each in specs]
        trees = [offline.replay(each, recordings, recordings.paths()) for each in specs]

    print(f"\nOn {chains[0].answers} answers. Agreement is how often the first choice is right, if all above it was.")
    for each, chain, tree, note in zip(specs, chains, trees, ["as configured", "other numbering"], strict=False):
        print(f"\nLayers {layer_ids(each.taps)} ({note})" if each.taps else "")
        print(f"  Agreement by depth: {' '.join(f'{share:.2f}' for share in chain.by_depth())}")
        print(f"  Accept length with {each.tree_size} nodes: {tree.accept_length:.2f}")
        print(f"  Drafting: {1e3 * tree.seconds / tree.steps:.1f} ms a step")
    print("\n" + _verdict(specs, chains))


def _verdict(specs: Sequence[DrafterSpec], chains: Sequence[Agreement]) -> str:
    firsts = [next(iter(chain.by_depth()), 0.0) for chain in chains]
    if max(firsts) < _POOR:
        return "The drafter seldom agrees with the target on these prompts; `draftwood distill` can train one for them."
    if firsts[-1] > firsts[0] + max(_MARGIN, chains[0].steps ** -0.5):  # Two standard errors, at the most.
        return f"The other numbering is better: use --speculative-target-layer-ids={layer_ids(specs[-1].taps)}"
    return "The drafter fits the target."
