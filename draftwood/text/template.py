"""Renders a conversation with the model's chat template."""

import functools
import json
import re
import secrets
from collections.abc import Mapping
from typing import Any

from draftwood.core.errors import ConfigError, RequestError
from draftwood.core.requests.chats import THINKING_SWITCHES
from draftwood.core.requests.inputs import Chat
from draftwood.text import conversation
from draftwood.text.markers import Markers, any_of, map_strings
from draftwood.text.template_traits import TemplateTraits
from draftwood.text.tools.formats import FORMATS, choose_format

THINKING_MARKERS = "<think>", "</think>"

# Keywords of `apply_chat_template` itself, which would change what it returns.
_RESERVED = {"conversation", "chat_template", "tokenize", "return_dict", "return_tensors", "truncation", "padding"}
_RESERVED |= {"messages", "return_assistant_tokens_mask"}
_MARKER_LIKE = re.compile(r"<.+>|\[.+\]")


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, special: Mapping[str, int], tool_parser: str, defaults: Mapping[str, Any]
    ) -> None:
        """It puts aliases into the template of `tokenizer`, which is transformers'."""
        try:
            self._defaults = _variables(defaults)
        except RequestError as error:
            raise ConfigError(f"default_{error}") from None
        self._apply = functools.partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        self._source, self._traits = str(tokenizer.chat_template or ""), TemplateTraits.of(self._apply)
        self.tool_format, self._shows_calls = choose_format(tool_parser, self._traits.call_sample)
        self._form = FORMATS[self.tool_format]

        # Not every token that frames a turn is special: DeepSeek's <｜User｜> is not.
        written = {*THINKING_MARKERS, *self._form.markers}
        seen = " ".join([self._source, self._traits.turn_sample, self._traits.call_sample, *written])
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        framing = {text: index for text, index in added.items() if text in seen and _MARKER_LIKE.fullmatch(text)}
        self.markers = Markers({**special, **framing})
        self._written = any_of(written & self.markers.ids.keys())

        tokenizer.chat_template = map_strings(tokenizer.chat_template, self.markers.disguise)
        self._apply = functools.partial(self._apply, **map_strings(tokenizer.special_tokens_map, self.markers.disguise))
        disguised = TemplateTraits.of(self._apply)
        # Those that it puts together, as in '<|' + role + '|>', have no alias in it.
        assembled = self.markers.pattern.findall(disguised.turn_sample + disguised.call_sample)
        self._assembled = any_of(set(assembled)) if assembled else None

    def render(self, chat: Chat) -> str:
        """With an alias for each marker that is to be a token."""
        if not self._source:
            raise RequestError("This model has no chat template; send a plain prompt, or set --chat-template.")
        variables = {**self._defaults, **_variables(chat.template_kwargs)}
        variables |= {} if chat.adds_generation_prompt else {"add_generation_prompt": False}
        tools = list(chat.tools.definitions if chat.tools else ())
        end = secrets.token_hex(12) if chat.continues else ""  # Marks where the last message's own text ends.
        messages = self._messages(chat, tools, end)
        variables |= {"tools": tools} if tools and self._traits.shows_tools else {}
        if self._assembled:
            messages, variables = self.markers.break_up([messages, variables], self._assembled)
        try:
            text = self._apply(messages, **variables)
        except Exception as error:  # A template is code, and can raise anything.
            cause = self.markers.reveal(self.markers.mend(str(error)))
            raise RequestError(f"The chat template refused these messages: {cause}") from None
        if end:
            text, found, _ = text.partition(end)
            if not found:
                raise RequestError("The chat template leaves out the last message, so it cannot be continued.")
        return self.markers.mend(self.markers.disguise(text, self._assembled)) if self._assembled else text

    def _messages(self, chat: Chat, tools: list[Any], end: str) -> list[conversation.Message]:
        traits, form = self._traits, self._form
        own = functools.partial(self.markers.disguise, which=self._written)
        messages = conversation.plain_messages(chat.messages, self._source, traits.part_separator)
        if end and messages[-1].get("tool_calls"):
            raise RequestError("A message with tool calls cannot be continued; give their results after it.")
        messages[-1]["content"] += end
        for message in messages:  # The markers of thoughts and calls, as a model writes them or is told to.
            if message["role"] in ("assistant", "system", "developer"):
                message["content"] = own(message["content"])
        if not traits.takes_late_system:
            messages = conversation.with_one_system_turn(messages)
        if form.ids_name_function:
            conversation.rename_calls(messages, form)
        if not self._shows_calls:
            messages = conversation.spell_out_calls(messages, self._write)
        elif not traits.takes_parallel_calls:
            messages = conversation.with_one_call_a_turn(messages)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            if traits.takes_arguments_as_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return (
            conversation.describe_tools(messages, tools, self._write) if tools and not traits.shows_tools else messages
        )

    def _write(self, calls: conversation.Calls) -> str:
        """The markers around the calls are tokens, and any in their arguments are text."""
        text = self._form.write(self.markers.break_up(calls, self._written))
        return self.markers.mend(self.markers.disguise(text, self._written))


def _variables(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or _RESERVED & given.keys():
        problem = f"chat_template_kwargs must be a mapping without {', '.join(sorted(_RESERVED))}."
        raise RequestError(problem, "chat_template_kwargs")
    switches = [given[name] for name in THINKING_SWITCHES if isinstance(given.get(name), bool)]
    return {**(dict.fromkeys(THINKING_SWITCHES, switches[0]) if switches else {}), **given}
