"""Turns a sequence's tokens into content, reasoning and tool calls, and finds the token that ends it."""

from draftwood.core.requests.outputs import FinishReason
from draftwood.core.requests.sampling import SamplingParams
from draftwood.text.detokenizer import Detokenizer, StopStrings
from draftwood.text.grammar.state import GrammarState
from draftwood.text.reasoning import Phase, Thinking
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.tools.parser import ToolParser
from draftwood.text.tools.thought import Thought


class OutputParser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        params: SamplingParams,
        thinking: Thinking,
        tools: ToolParser | None,
    ) -> None:
        self.tokenizer, self.thinking, self.tools = tokenizer, thinking, tools
        self.finish_reason: FinishReason | None = None
        self.content: list[str] = []
        self.thoughts: list[str] = []  # One for each token of thinking.
        self._thought = Thought(tools.another()) if tools and thinking.phase is not Phase.ANSWERING else None
        self._calling_tokens = 0  # Those of an unclosed thought that turned out to be calls.
        self._detokenizer = Detokenizer(
            tokenizer, [] if params.constraint else prompt, skips_special=params.skip_special_tokens
        )
        self._includes_stop = params.include_stop_str_in_output
        self.stops = StopStrings(params.stop, includes=self._includes_stop)
        self._written: list[str] = []  # The content with its tool calls.

    @property
    def reasoning_tokens(self) -> int:
        return len(self.thoughts) - self._calling_tokens

    def push(self, token: int, grammar: GrammarState | None, *, is_end: bool, is_last: bool, may_stop: bool) -> str:
        """Returns the content that it releases. `is_end` marks an end token, and `is_last` the length limit."""
        ends = is_end or bool(grammar and grammar.is_final)
        thinking, self.thinking = self.thinking, self.thinking.after(token)
        is_marker = thinking.owns(token) and token in (thinking.opener, thinking.closer)
        text = "" if is_marker or (is_end and not self._includes_stop) else self._detokenizer.push(token)
        if ends or is_marker or is_last:
            text += self._detokenizer.flush()
        if thinking.owns(token):
            text = self._think(text, grammar, is_over=token == thinking.closer or is_last, is_end=is_end)
        text, stopped = self.stops.push(text, may_stop)
        if stopped and grammar:  # "stop" promises a whole match, and a stop string may have cut it short.
            self.finish_reason = "stop" if grammar.would_complete("".join(self._written) + text) else "length"
        elif ends or stopped or is_last:
            self.finish_reason = "stop" if ends or stopped else "length"
            text += self.stops.flush()
        self._written.append(text)
        if tools := self.tools:
            text = tools.push(text, is_last=self.finish_reason is not None)
            if tools.is_done or (tools.has_called and self.finish_reason == "stop"):
                self.finish_reason = "tool_calls"
        self.content.append(text)
        return text

    def _think(self, text: str, grammar: GrammarState | None, *, is_over: bool, is_end: bool) -> str:
        """Adds a token's text to the thought. If the answer ends inside the thought, returns its last calls."""
        calls = ""
        if self._thought and is_end:
            length = len(grammar.thought_call_text.decode(errors="replace")) if grammar else None
            said, (rest, calls) = self._thought.push(text), self._thought.end(length)
            text, count = said + rest, len(self.tokenizer.encode_fragment(calls)) + bool(calls)
            self._calling_tokens = min(count, len(self.thoughts))
        elif self._thought:
            text = self._thought.push(text) + (self._thought.close() if is_over else "")
        self.thoughts.append(text)
        return calls
