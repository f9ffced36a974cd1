"""One choice of a request as it grows: its tokens, its place in its grammar, and its deltas."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from draftwood.cluster.requests.output_parser import OutputParser
from draftwood.core.messages.answers import LEAD, Answer
from draftwood.core.messages.step import NO_TOKEN, Run, Sampling, TokenScore
from draftwood.core.requests.outputs import Choice, Delta, FinishReason, Logprob, Speculation
from draftwood.core.requests.sampling import SamplingParams
from draftwood.core.tree import ORIGINS, Source
from draftwood.text.grammar.backends.base import Grammar
from draftwood.text.grammar.lexicon import Lexicon
from draftwood.text.grammar.preamble import Preamble
from draftwood.text.grammar.state import MAX_MASK_SECONDS, GrammarState
from draftwood.text.grammar.thought_call import ThoughtCall
from draftwood.text.reasoning import Thinking
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.tools.parser import ToolParser

_DEAD_END = (
    "The constraint has reached a point where no token can follow. It may need a character that the model's vocabulary "
    "lacks, or a token that stop_token_ids or min_tokens rules out, or be too ambiguous for its backend."
)
_TOO_SLOW = f"The constraint took over {MAX_MASK_SECONDS:g} s for one token; make it less ambiguous."
NOT_A_NUMBER = (
    "The model's logits were NaN. Its weights may be damaged, or its activations may have overflowed; "
    "try --dtype bfloat16, and no --kv-cache-dtype."
)
_NO_GRAMMAR = contextlib.nullcontext()


class DraftHints(NamedTuple):
    """See `Admission`."""

    answer_scope: int = 0
    prediction: bytes = b""


class Sequence:
    def __init__(
        self,
        index: int,
        prompt: Collection[int],
        max_tokens: int,
        sampling: Sampling,
        params: SamplingParams,
        tokenizer: Tokenizer,
        thinking: Thinking,
        tools: ToolParser | None = None,
        cache_scope: bytes = b"",
        hints: DraftHints = DraftHints(),  # noqa: B008
    ) -> None:
        self.index, self.sampling, self.cache_scope, self.hints = index, sampling, cache_scope, hints
        self.tokens = list(prompt)
        self.num_prompt_tokens = len(prompt)
        self.reusable = len(prompt) if params.max_cached_tokens is None else params.max_cached_tokens
        self.wants_answer, self.prompt_alternatives = max_tokens > 0, params.prompt_logprobs or 0
        # The positions whose logits score its prompt. The first choice does that for all, and is never overtaken.
        scores = params.prompt_logprobs is not None and index == 0
        self.scored = range(params.logprob_start_len, len(prompt) - 1) if scores else range(0)
        self.priority, self.may_overtake = params.priority, scores or params.prompt_logprobs is None
        self.problem: str | None = None  # Why its constraint cannot go on.
        self.fault: str | None = None  # Why the engine cannot.
        self.grammar: GrammarState | None = None  # It outlives preemption, as the tokens do.
        self.constraint, self.limit = params.constraint, len(prompt) + max_tokens
        self._output = OutputParser(tokenizer, self.tokens, params, thinking, tools)
        self._end_tokens = frozenset(sampling.end_tokens)
        self._may_end_by_text = bool(params.stop or self.constraint or tools)
        self.speculation = Speculation()

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._output.finish_reason

    @property
    def has_ended(self) -> bool:
        return bool(self._output.finish_reason or self.problem or self.fault)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def awaits_grammar(self) -> bool:
        return self.constraint is not None and self.grammar is None

    @contextlib.contextmanager
    def catching_grammar_errors(self) -> Iterator[None]:
        """A fault in its grammar's backend ends this sequence, and not the engine."""
        try:
            yield
        except Exception as error:
            self.problem = f"The constraint's backend failed with {error!r:.300}; try another --grammar-backend."

    def constrain(self, grammar: Grammar, lexicon: Lexicon) -> None:
        assert self.constraint
        matcher, is_json = grammar.start(), self.constraint.kind in ("json_schema", "tools")
        caller, call_matcher = None, matcher
        if tools := self._output.tools:
            caller = self._output.tokenizer.token_id(tools.form.trigger)
            if tools.may_chat:
                matcher, is_json = Preamble.before(matcher, lexicon, tools.form), False
        thought_call = None if caller is None else ThoughtCall(call_matcher, caller)
        ends = self.sampling.end_tokens
        self.grammar = GrammarState.start(matcher, lexicon, ends, self._output.thinking, is_json, thought_call)

    def take(self, run: Run) -> Callable[[], Delta]:
        """Add a run's tokens. If it cannot end the answer, its text waits for the call, which must precede the next."""
        tokens = run.tokens
        if (
            self._may_end_by_text
            or len(tokens) >= self.room
            or tokens[-1] == NO_TOKEN
            or not self._end_tokens.isdisjoint(tokens)
        ):
            delta = self.extend(run)
            return lambda: delta
        self.tokens += tokens

        def describe() -> Delta:
            del self.tokens[-len(tokens) :]
            return self.extend(run)

        return describe

    def extend(self, run: Run) -> Delta:
        """Take a run one token at a time, so that whatever ends the answer or its thinking acts at its own position."""
        is_first, thought = self.generated == 0, len(self._output.thoughts)
        pieces = []
        for token, source in zip(run.tokens, run.sources, strict=True):
            if token == NO_TOKEN:
                self.fault = NOT_A_NUMBER
                break
            with self.catching_grammar_errors() if self.constraint else _NO_GRAMMAR:
                self._follow(token)
                if not self.problem:
                    pieces.append((self._push(token), ORIGINS[source]))
            if self.problem or self.finish_reason:
                break
        count = len(pieces)
        logprobs = [self._logprob(token, score) for token, score in zip(run.tokens, run.scores[:count], strict=False)]
        if not is_first:
            accepted = min(count, len(run.tokens) - 1)
            forced, predicted = map(run.sources[:count].count, (Source.FORCED, Source.PREDICTION))
            self.speculation += Speculation(1, run.drafted, accepted, forced, count, predicted)
        reasoning = "".join(self._output.thoughts[thought:])
        calls = self._output.tools.news() if self._output.tools else []
        return Delta(
            self.index, list(run.tokens[:count]), pieces, logprobs or None, self.finish_reason, None, reasoning, calls
        )

    def end_unanswered(self) -> Delta:
        """For one that wants no answer, once its prompt has been read."""
        self._output.finish_reason = "length"
        return Delta(self.index, [], [], None, self.finish_reason)

    def answer(self) -> Answer:
        first, tokens = self.num_prompt_tokens, self.tokens
        return Answer(self.hints.answer_scope, tuple(tokens[max(first - LEAD, 0) : first]), tuple(tokens[first:]))

    def choice(self) -> Choice:
        """Without its logprobs, which the client collects from the deltas: to send them at once would stall a step."""
        assert self.finish_reason
        text, tokens = "".join(self._output.content), self.tokens[self.num_prompt_tokens :]
        thinking = "".join(self._output.thoughts), self._output.reasoning_tokens
        calls = self._output.tools.calls() if self._output.tools else []
        stop = self._output.stops.found
        return Choice(self.index, text, tokens, self.finish_reason, None, self.speculation, *thinking, calls, stop)

    def _follow(self, token: int) -> None:
        """Move the grammar on. A draw is illegal only where the ranks had no mask, or an empty one."""
        if self.grammar is None or self.problem:
            return
        if self.grammar.is_too_slow:
            self.problem = _TOO_SLOW
        elif moved := self.grammar.after(token):
            self.grammar = moved
        elif not (token in self.sampling.end_tokens and self.grammar.is_complete):
            self.problem = _DEAD_END

    def _push(self, token: int) -> str:
        self.tokens.append(token)
        is_end, may_stop = token in self._end_tokens, self.generated > self.sampling.min_tokens
        return self._output.push(token, self.grammar, is_end=is_end, is_last=not self.room, may_stop=may_stop)

    def _logprob(self, token: int, score: TokenScore) -> Logprob:
        def entry(token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
            spelling = self._output.tokenizer.spelling(token)
            return Logprob(token, spelling.decode(errors="replace"), logprob, top, spelling)

        return entry(token, score.logprob, tuple(map(entry, score.top_tokens, score.top_logprobs)))
