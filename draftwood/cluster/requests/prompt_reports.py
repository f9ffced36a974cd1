"""What a client is told of its own prompt: its text, and its logprobs a chunk at a time."""

import codecs
from collections.abc import Sequence

import numpy as np

from draftwood.core.messages.client import PromptReport
from draftwood.core.messages.step import PromptScores
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Echo, ScoredTokens
from draftwood.text.tokenizer import Tokenizer


def first_report(request: Request, prompt: Sequence[int], tokenizer: Tokenizer) -> PromptReport | None:
    """All that needs no step. That includes the first token of the logprobs, which has none."""
    params, first = request.params, None
    if params.prompt_logprobs is not None:
        tokens = np.array(prompt[params.logprob_start_len : params.logprob_start_len + 1], np.int32)
        arrays = tokens, np.full(len(tokens), np.nan, np.float32), np.zeros_like(tokens)
        first = _spelled(tokenizer, *(array.tobytes() for array in arrays))
    echo = _echo(request, prompt, tokenizer) if params.echo else None
    return PromptReport(request.id, echo, first) if echo or first else None


def scored_tokens(scores: PromptScores, tokenizer: Tokenizer) -> ScoredTokens | None:
    """`None` if some are not numbers."""
    if np.isnan(np.frombuffer(scores.logprobs, np.float32)).any():
        return None
    return _spelled(tokenizer, scores.tokens, scores.logprobs, scores.ranks)


def _spelled(tokenizer: Tokenizer, tokens: bytes, logprobs: bytes, ranks: bytes) -> ScoredTokens:
    named = np.unique(np.frombuffer(tokens, np.int32)).tolist()
    return ScoredTokens(tokens, logprobs, ranks, {token: tokenizer.spelling(token) for token in named})


def _echo(request: Request, prompt: Sequence[int], tokenizer: Tokenizer) -> Echo:
    """If the prompt ends inside a character, the answer's text begins with all of that character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    spelled = decoder.decode(b"".join(map(tokenizer.spelling, prompt)), final=request.params.max_tokens == 0)
    return Echo(given, max(spelled.find(given), 0)) if isinstance(given := request.prompt, str) else Echo(spelled)
