"""Describes the work of an engine on GPUs, and the speed that the cost model estimates from it. Needs Triton."""

from collections.abc import Mapping

from draftwood.launch.cli.plan.table import aligned
from draftwood.workers.cost_model.estimate import CONTEXT, PROMPT, CostModel
from draftwood.workers.cost_model.hardware import ACCEPT_LENGTHS, Hardware
from draftwood.workers.cost_model.target import TargetCosts
from draftwood.workers.cost_model.work import Cost
from draftwood.workers.resolved_config import ResolvedConfig

_STEP_TOKENS = (1, 8, 64, 512)
_CONTEXTS = (1000, 128_000)
_HEADING = ["Step", "Launches", "Programs each", "GB moved", "Collectives", "Estimated ms", "Estimated tokens/s"]


def describe_speed(resolved: ResolvedConfig, *, is_split: bool) -> str:
    model = CostModel(resolved, Hardware(), min(CONTEXT, resolved.context_length), is_split=is_split)
    prompt = min(PROMPT, resolved.context_length)
    cases = {f"{count} plain": model.plain(count) for count in _STEP_TOKENS}
    cases |= {f"Tree of {nodes}": model.tree(nodes) for nodes in model.tree_sizes}
    cases[f"Prompt of {prompt:,}"] = model.prefill(prompt)
    rows = [[name, *_figures(each.target.total, each.seconds), f"{each.rate:,.0f}"] for name, each in cases.items()]
    if model.drafter:
        drafting = model.drafter.step(max(model.tree_sizes, default=2)).total
        rows.append(["The drafter alone", *_figures(drafting, drafting.seconds), ""])
    return "\n".join(
        [
            "Speed is an estimate for Triton's kernels in graphs, on RTX PRO 6000 cards over PCIe, not a measurement.",
            f"Counts are one rank's. A plain step has so many requests, each at a context of {model.context:,}.",
            "",
            aligned([_HEADING, *rows], 1),
            *_drafting(model),
        ]
    )


def compare_choices(resolved: ResolvedConfig, tokens: Mapping[int, int]) -> str:
    """`tokens` has the cache's capacity for each value of `--dcp-size`."""
    config, contexts = resolved.config, sorted({min(context, resolved.context_length) for context in _CONTEXTS})
    cases = [(requests, context) for requests in (1, 8) for context in contexts]
    rows = [["--dcp-size", "Tokens that fit", *(f"{requests} at {context:,}" for requests, context in cases)]]
    for size, capacity in tokens.items():
        costs = TargetCosts(resolved.target, config.tp_size, Hardware(), fp8_cache=config.fp8_cache, is_split=size > 1)
        rates = [
            f"{requests / costs.step(requests, 1, context).total.seconds:,.0f}"
            if requests * context <= capacity
            else "no room"
            for requests, context in cases
        ]
        rows.append([f"{size}, {'split' if size > 1 else 'whole copies'}", f"{capacity:,}", *rates])
    heading = "Estimated tokens/s of plain decoding for either kind of cache, with so many requests at such a context:"
    return f"{heading}\n\n{aligned(rows, 1)}"


def _figures(cost: Cost, seconds: float) -> list[str]:
    counts = [f"{cost.launches:,.0f}", f"{cost.programs / cost.launches:,.0f}", f"{cost.bytes / 1e9:,.2f}"]
    return [*counts, f"{cost.collectives:,.0f}", f"{seconds * 1e3:,.1f}"]


def _drafting(model: CostModel) -> list[str]:
    if model.drafter is None:
        return []
    passes = model.drafter.passes
    sizes = ", ".join(f"{each.bytes / 1e9:.2f}" for each in passes)
    lines = ["", f"The drafter moves {sizes} GB in its {'passes' if passes[1:] else 'pass'}."]
    if lengths := ", ".join(str(ACCEPT_LENGTHS[nodes]) for nodes in model.tree_sizes):
        lines.append(f"A tree is one request's, and its time includes drafting. Assumed accept lengths: {lengths}.")
    return lines
