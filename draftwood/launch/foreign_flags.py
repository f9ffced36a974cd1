"""The flags of a pasted SGLang or vLLM line that are not ours."""

import fnmatch
import itertools
import re
from collections.abc import Collection, Sequence

from draftwood.config import did_you_mean
from draftwood.errors import ConfigError

# They tune the other runtime, or restate what we detect. Patterns as in a shell.
_WITHOUT_EFFECT = """
    *-backend *mamba-* linear-attn-* *flashinfer* triton-* *cuda-graph* *torch-compile* *all-reduce *allreduce*
    *overlap* *shared-experts-fusion enable-symm-mem enable-nccl-nvls enable-p2p-check nccl-port dist-timeout
    dist-init-addr quantization speculative-draft-model-quantization modelopt-quant speculative-attention-mode
    speculative-adaptive* speculative-ngram-*-breadth ep ep-size expert-parallel-size enable-expert-parallel
    moe-dense-tp-size page-size block-size schedule* *async-scheduling max-prefill-tokens enable-mixed-chunk
    num-continuous-decode-steps stream-interval radix-eviction-policy tokenizer-worker-num *tokenizer-batch-*code
    model-loader-extra-config weight-loader-* numa-node sleep-on-idle skip-server-warmup enable-metrics
    enable-cache-report collect-tokens-histogram decode-log-interval log-level-http show-time-cost random-seed
    enable-deterministic-inference use-ray language-model-only enable-auto-tool-choice enable-prefix-caching
    enable-chunked-prefill disable-log-*
""".split()  # noqa: SIM905
_NEUTRAL_VALUES = {
    **dict.fromkeys(["dp", "dp-size", "data-parallel-size", "pp-size", "pipeline-parallel-size", "nnodes"], ("1",)),
    **dict.fromkeys(["node-rank", "base-gpu-id"], ("0",)),
    **dict.fromkeys(["speculative-accept-threshold-single", "speculative-accept-threshold-acc"], ("1", "1.0")),
    "load-format": ("safetensors", "fastsafetensors"),
    "chunked-prefill-size": ("-1",),
    "kv-cache-dtype": ("bf16", "bfloat16"),
    "tokenizer-mode": ("auto",),
}
_SHORT_FORMS = {  # SGLang takes any start of a flag, and its users' lines have these.
    "speculative-algo": "speculative-algorithm",
    "speculative-draft-model": "speculative-draft-model-path",
    "mem-frac": "mem-fraction-static",
    "mem-fraction": "mem-fraction-static",
    "context-len": "context-length",
    "enforce-eager": "disable-cuda-graph",  # vLLM's name.
    "disable-radix": "disable-radix-cache",
}
_COUNTERPARTS = {
    "max-model-len": "context-length",
    "gpu-memory-utilization": "mem-fraction-static",
    "max-num-seqs": "max-running-requests",
    "max-num-batched-tokens": "chunked-prefill-size",
    "no-enable-prefix-caching": "disable-radix-cache",
    "speculative-config": "speculative-algorithm",
    "tokenizer": "tokenizer-path",
    **dict.fromkeys(["dp", "dp-size", "data-parallel-size"], "num-replicas"),
}
_SWITCH = re.compile(
    r"(enable|disable|enforce|skip|show|use|sleep|collect)-.*|.*-(only|adaptive|scheduling|first|disable-\w+)"
)
_FLAG = re.compile(r"--[A-Za-z][\w-]*(=.*)?", re.DOTALL)


def sift(words: Sequence[str], ours: Collection[str]) -> tuple[list[str], list[str]]:
    """The words for our own parser, and the flags that have no effect here. All others are refused together."""
    kept: list[str] = []
    ignored: list[str] = []
    refused: list[str] = []
    pending = list(words)
    while pending and pending[0] != "--":
        if not _FLAG.fullmatch(word := pending.pop(0)):
            kept.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        name = _SHORT_FORMS.get(name := name.replace("_", "-"), name)
        is_neutral = (value if equals else "".join(pending[:1])) in _NEUTRAL_VALUES.get(name, ())
        if f"--{name}" in ours and not is_neutral:
            kept.append(f"--{name}{equals}{value}")
            continue
        is_ignored = is_neutral or any(fnmatch.fnmatchcase(name, pattern) for pattern in _WITHOUT_EFFECT)
        (ignored if is_ignored else refused).append(f"--{name}")
        if not (equals or _SWITCH.fullmatch(name)) and pending and not _FLAG.fullmatch(pending[0]):
            pending = list(itertools.dropwhile(str.isdecimal, pending[1:]))  # Its value, or its list of sizes.
    if refused:
        raise ConfigError(
            f"These flags are not supported, and ignoring them could change the results: {', '.join(refused)}."
            + "".join(dict.fromkeys(_hint(flag, ours) for flag in refused))
        )
    return kept + pending, ignored


def _hint(flag: str, ours: Collection[str]) -> str:
    if (counterpart := f"--{_COUNTERPARTS.get(flag[2:])}") in ours:
        return f" For {flag}, see {counterpart}."
    return did_you_mean(flag, ours, cutoff=0.85)
