"""One choice of a request as it grows: its tokens, its text and the rules that end it."""

from collections.abc import Sequence

from draftwood.messages import Run, Sampling, TokenScore
from draftwood.requests import Choice, Delta, FinishReason, Logprob, Speculation
from draftwood.text.detokenizer import Detokenizer, StopStrings
from draftwood.text.tokenizer import Tokenizer
from draftwood.tree import Source


class Answer:
    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        stop: Sequence[str],
        tokenizer: Tokenizer,
    ) -> None:
        self.index, self.sampling = index, sampling
        self.tokens = list(prompt)
        self.num_prompt_tokens = len(prompt)
        self.finish_reason: FinishReason | None = None
        self._limit = len(prompt) + max_tokens
        self._tokenizer, self._detokenizer, self._stops = tokenizer, Detokenizer(tokenizer, prompt), StopStrings(stop)
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self._speculation = Speculation()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    def extend(self, run: Run) -> Delta:
        """Take a run one token at a time, so that whatever ends the answer acts at its own position."""
        is_first = self.generated == 0
        pieces = []
        for token, source in zip(run.tokens, run.sources, strict=True):
            pieces.append((self._push(token), Source(source).name.lower()))
            if self.finish_reason:
                break
        count = len(pieces)
        logprobs = [self._logprob(token, score) for token, score in zip(run.tokens, run.scores[:count], strict=False)]
        self._pieces += [text for text, _ in pieces]
        self._logprobs += logprobs
        if not is_first:
            accepted = min(count, len(run.tokens) - 1)
            self._speculation += Speculation(steps=1, drafted=run.drafted, accepted=accepted, emitted=count)
        return Delta(self.index, list(run.tokens[:count]), pieces, logprobs or None, self.finish_reason)

    def choice(self) -> Choice:
        assert self.finish_reason
        text, tokens = "".join(self._pieces), self.tokens[self.num_prompt_tokens :]
        return Choice(self.index, text, tokens, self.finish_reason, self._logprobs or None, self._speculation)

    def _push(self, token: int) -> str:
        """Add a token, and return the text that it releases."""
        self.tokens.append(token)
        ends = token in self.sampling.end_tokens
        text = "" if ends else self._detokenizer.push(token)
        if ends or not self.room:
            text += self._detokenizer.flush()
        text, stopped = self._stops.push(text, may_stop=self.generated > self.sampling.min_tokens)
        if ends or stopped or not self.room:
            self.finish_reason = "stop" if ends or stopped else "length"
            text += self._stops.flush()
        return text

    def _logprob(self, token: int, score: TokenScore) -> Logprob:
        decode = self._tokenizer.decode
        top = [
            Logprob(other, decode([other]), p) for other, p in zip(score.top_tokens, score.top_logprobs, strict=True)
        ]
        return Logprob(token, decode([token]), score.logprob, tuple(top))
