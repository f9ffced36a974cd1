"""Turns a request into sequences that the scheduler can run, or says what is wrong with it."""

import hashlib
import secrets
from array import array
from collections import abc
from collections.abc import Callable, Iterable
from typing import Any

from draftwood.cluster.requests.sequence import DraftHints, Sequence
from draftwood.core.errors import ConfigError, ContextLengthError, RequestError, blaming
from draftwood.core.messages.step import Sampling
from draftwood.core.requests.inputs import Chat, Request
from draftwood.core.requests.sampling import SamplingParams
from draftwood.kernels.sampling.noise import choice_seed
from draftwood.text.conversation import last_text
from draftwood.text.reasoning import Phase, Thinking, choose_reasoning
from draftwood.text.tokenizer import PretrainedTokenizer, Tokenizer, has_tokenizer
from draftwood.text.tools.base import ToolFormat
from draftwood.text.tools.formats import FORMATS
from draftwood.text.tools.grammar import constrain_calls
from draftwood.text.tools.parser import ToolParser
from draftwood.workers.resolved_config import ResolvedConfig

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_TOKENIZED_CONTEXTS = 2  # The most that is tokenized or detokenized without being run.
_PREDICTED_TOKENS = 1 << 18  # For all the choices of a call, since the drafter indexes each one's.
_PREDICTED_CHARACTERS = 8  # That are tokenized for each of those.
_GREEDY_BELOW = 1e-5  # Dividing by less could overflow, and the noise would not matter anyway.


class InputProcessor:
    def __init__(self, resolved: ResolvedConfig) -> None:
        self.tokenizer = Tokenizer()
        if has_tokenizer(resolved.tokenizer):
            config = resolved.config
            self.tokenizer = PretrainedTokenizer(
                resolved.tokenizer,
                resolved.chat_template,
                config.trust_remote_code,
                config.tool_call_parser,
                config.template_defaults,
            )
        self._answer_rule = resolved.config.speculative_answer_scope
        self.has_lookups = bool(resolved.drafter and resolved.drafter.has_lookups)
        self._vocab_size = resolved.target.architecture.vocab_size
        self._reasoning = choose_reasoning(resolved.config.reasoning_parser, self.tokenizer)

        checkpoint, file = resolved.target.checkpoint, "generation_config.json"
        generation = checkpoint.read_json(file) if file in checkpoint.files else {}
        given = {name: generation[name] for name in _DEFAULTS if generation.get(name) is not None}
        try:
            self._defaults = SamplingParams.from_fields(_DEFAULTS | given)
        except RequestError as error:
            raise ConfigError(f"Correct {file} of {checkpoint.name}: {error}") from None
        stored = checkpoint.read_json("config.json")
        sources = generation, stored, stored.get("text_config") or {}
        ends = {*self.tokenizer.end_tokens, *(end for each in sources for end in _as_list(each.get("eos_token_id")))}
        self._end_tokens = {token for token in ends if 0 <= token < self._vocab_size}

    def open(self, request: Request, context_length: int, prediction: bytes = b"") -> tuple[list[Sequence], int]:
        """One sequence for each choice, and the seed that they use."""
        with blaming("messages" if isinstance(request.prompt, Chat) else "prompt"):
            prompt, room = self._encode(request, context_length)
        params = request.params
        for name in "stop_token_ids", "logit_bias":
            with blaming(name):
                self._require_known(name, getattr(params, name))
        chat = request.prompt if isinstance(request.prompt, Chat) else None
        thinking = self._reasoning.start(prompt, is_chat=chat is not None, is_constrained=bool(params.constraint))
        if chat and chat.continues:
            thinking = self._resume(chat, params)
        form = FORMATS[self.tokenizer.tool_format]
        if chat and chat.tools:
            with blaming("tools"):
                constraint = constrain_calls(self.tokenizer.tool_format, chat.tools, params.constraint)
            params = params.model_copy(update={"constraint": constraint})

        seed = secrets.randbits(63) if params.seed is None else params.seed
        is_either = bool(chat and chat.tools and request.params.constraint and not chat.tools.required)
        scope = hashlib.blake2b(ascii((request.tenant, params.cache_salt)).encode(), digest_size=16).digest()
        hints = DraftHints(self._answer_scope(params, scope), prediction)
        max_tokens, sequences = room if params.max_tokens is None else min(params.max_tokens, room), []
        for index in range(params.n):
            sampling, parser = self._sampling(params, choice_seed(seed, index)), None
            if chat and chat.tools:
                make_id = _call_ids(form, chat, prompt, sampling.noise_seed)
                parser = ToolParser(form, chat.tools, make_id, is_either=is_either)
            sequences.append(
                Sequence(index, prompt, max_tokens, sampling, params, self.tokenizer, thinking, parser, scope, hints)
            )
        return sequences, seed

    def encode_prediction(self, text: str, choices: int, context_length: int) -> bytes:
        """For so many choices. It is only a hint, so a long one is cut off, and a lone surrogate is no error."""
        if not (text and self.has_lookups):
            return b""
        most = min(context_length, _PREDICTED_TOKENS // choices)
        text = text[: _PREDICTED_CHARACTERS * most].encode(errors="replace").decode()
        return array("i", self.tokenizer.encode_fragment(text)[:most]).tobytes()

    def tokenize(self, prompt: str | Chat, context_length: int, *, with_special: bool) -> list[int]:
        """A prompt may be too long to run, since that is what a caller wants to know."""
        limit = _TOKENIZED_CONTEXTS * context_length
        with blaming("messages" if isinstance(prompt, Chat) else "prompt"):
            try:
                return self.tokenizer.encode(prompt, limit, with_special=with_special)
            except ContextLengthError:
                raise ContextLengthError.of(context_length, f"more than {limit}") from None

    def detokenize(self, tokens: abc.Sequence[int], context_length: int) -> str:
        with blaming("tokens"):
            if len(tokens) > (limit := _TOKENIZED_CONTEXTS * context_length):
                raise RequestError(f"tokens has {len(tokens):,} items, and the limit is {limit:,}.")
            self._require_known("tokens", tokens)
        return self.tokenizer.decode(tokens)

    def _answer_scope(self, params: SamplingParams, cache_scope: bytes) -> int:
        rule = self._answer_rule
        shares = params.reuse_answers and (rule in ("auto", "key") or (rule == "salt" and params.cache_salt))
        return int.from_bytes(cache_scope[:7]) + 1 if shares and self.has_lookups else 0

    def _resume(self, chat: Chat, params: SamplingParams) -> Thinking:
        """A grammar starts with the answer, so it cannot complete JSON or a call that the last message has begun."""
        text = last_text(chat.messages) if chat.messages[-1]["role"] == "assistant" else ""
        is_json = params.constraint is not None and params.constraint.kind == "json_schema"
        thinking = self._reasoning.resume(text)
        if text.strip() and thinking.phase is Phase.ANSWERING and (is_json or (chat.tools and chat.tools.required)):
            problem = "An assistant's message cannot be continued under a JSON schema or a required call; drop either."
            raise RequestError(problem, "messages")
        return thinking

    def _encode(self, request: Request, context_length: int) -> tuple[abc.Sequence[int], int]:
        """The prompt's tokens, and how many can follow."""
        params = request.params
        given = request.prompt
        prompt = given if isinstance(given, tuple) else self.tokenizer.encode(given, context_length)
        if not prompt:
            raise RequestError("The prompt is empty; give at least one token.")
        room = context_length - len(prompt)
        if room < max(params.min_tokens, params.max_tokens != 0):
            wanted = "min_tokens" if room > 0 else "all of them" if params.max_tokens == 0 else "an answer"
            raise ContextLengthError.of(context_length, len(prompt), wanted)
        if params.logprob_start_len > len(prompt):
            problem = f"logprob_start_len ({params.logprob_start_len}) exceeds the prompt's {len(prompt)} tokens."
            raise RequestError(problem, "logprob_start_len")
        self._require_known("the prompt", prompt)
        return prompt, room

    def _require_known(self, name: str, tokens: Iterable[int]) -> None:
        if (largest := max(tokens, default=0)) >= self._vocab_size:
            raise RequestError(f"Token id {largest} in {name} is unknown; use ids below {self._vocab_size}.")

    def _sampling(self, params: SamplingParams, noise_seed: int) -> Sampling:
        def setting(name: str) -> Any:
            return getattr(self._defaults if getattr(params, name) is None else params, name)

        is_greedy = setting("temperature") < _GREEDY_BELOW or setting("top_p") == 0
        return Sampling(
            noise_seed=noise_seed,
            temperature=0.0 if is_greedy else setting("temperature"),
            top_k=setting("top_k") if 0 < setting("top_k") < self._vocab_size else 0,
            top_p=setting("top_p") or 1.0,
            min_p=setting("min_p"),
            repetition_penalty=setting("repetition_penalty"),
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=tuple(params.logit_bias.items()),
            min_tokens=params.min_tokens,
            end_tokens=tuple({*params.stop_token_ids, *(() if params.ignore_eos else self._end_tokens)}),
            top_logprobs=params.top_logprobs if params.logprobs else None,
        )


def _call_ids(form: ToolFormat, chat: Chat, prompt: abc.Sequence[int], seed: int) -> Callable[[str, int], str]:
    """One seed gives the same ids, and each turn of a conversation gets others."""
    earlier = sum(len(message.get("tool_calls") or ()) for message in chat.messages)
    digest = hashlib.blake2b(f"{seed}".encode() + array("q", prompt).tobytes(), digest_size=10).hexdigest()
    return lambda name, index: form.call_id(name, earlier + index, digest)


def _as_list(value: int | list[int] | None) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]
