"""A conversation that grows as Claude Code's does, on published templates, is computed only once."""

import contextlib
import itertools

import pytest
from tokenizers import AddedToken

from draftwood.core.config import PAGE_SIZE
from tests.support.engines import start, user
from tests.support.models.checkpoints import byte_tokenizer, write_model, write_reciter
from tests.support.servers import serving
from tests.text.test_templates import MARKER, read_template

SCHEMA = {"type": "object", "properties": {"day": {"type": "integer"}}}
TOOLS = [{"name": "plan", "input_schema": SCHEMA}, {"name": "rest", "input_schema": SCHEMA, "defer_loading": True}]
SLACK = PAGE_SIZE + 8  # The last page is not full, and a history may spell the start of an answer otherwise.


class Agent:
    def __init__(self, server):
        self._server, self._hashes, self.messages = server, itertools.count(), user("Plan my week, day by day.")

    def ask(self, **fields):
        """The answer, the prompt's tokens, and how many of them were cached."""
        billing = f"x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch={next(self._hashes):05x};"
        system = [{"type": "text", "text": text} for text in (billing, "You are a careful agent.")]
        body = {"system": system, "tools": TOOLS, "messages": self.messages, "thinking": {"type": "adaptive"}}
        answer = self._server.json("/v1/messages?beta=true", body | fields)
        usage = answer["usage"]
        return answer, usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]

    def go_on(self, content, step):
        """Each step adds something else to its result."""
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": f"Day {step} is planned."}
        reminder = {"type": "text", "text": "<system-reminder>Keep a list.</system-reminder>"}
        self.messages += [{"role": "assistant", "content": content}] + [
            user([result]),
            user([result | {"is_error": True}]),
            user([result, reminder]),
            [*user([result]), {"role": "system", "content": "<total_tokens>9 tokens left</total_tokens>"}],
            user([result | {"content": [{"type": "tool_reference", "tool_name": "rest"}]}]),
        ][step]


@contextlib.contextmanager
def agent_on(model):
    with start(model) as engine, serving(engine) as server:
        yield Agent(server)


@pytest.mark.parametrize(
    ("template", "family"),
    [
        ("qwen3_5_think", "qwen3_5"),
        ("qwen3", "qwen3"),
        ("qwen3_coder", "llama"),
        ("llama3_1", "llama"),
        ("deepseekv3_v6", "llama"),
        pytest.param("kimi", "kimi", marks=pytest.mark.download),
    ],
)
def test_each_turn_finds_the_prompt_before_it(tmp_path, template, family):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = read_template(template, tmp_path), "<s>"
    tokenizer.add_tokens([AddedToken(marker) for marker in sorted(set(MARKER.findall(tokenizer.chat_template)))])
    tokenizer.save_pretrained(model := write_model(tmp_path, family, vocab_size=288, max_position_embeddings=4096))
    with agent_on(model) as agent:
        _, question, _ = _, length, _ = agent.ask(max_tokens=2)
        for step in range(5):
            thought = {"type": "thinking", "thinking": f"Day {step} comes next, so I plan it.", "signature": "x"}
            agent.go_on(
                [thought, {"type": "tool_use", "id": f"toolu_{step}", "name": "plan", "input": {"day": step}}], step
            )
            before, (_, length, cached) = length, agent.ask(max_tokens=2)
            assert cached > before - SLACK, step

        # At a new question, Qwen's templates drop the thinking since the last one.
        agent.messages += [{"role": "assistant", "content": "All planned."}, *user("And the next week?")]
        kept = question if template in ("qwen3_5_think", "qwen3") else length
        assert agent.ask(max_tokens=2)[2] > kept - SLACK


def test_an_answer_that_comes_back_is_found_too(tmp_path):
    call = "\n<function=plan>\n<parameter=day>\n7\n</parameter>\n</function>\n"
    thoughts = [f"({letter})" for letter in "abcdefghijklmnopqrst"]
    line_break = byte_tokenizer().tokenize("\n")
    pieces = [
        "<think>",
        *line_break,
        *thoughts,
        "Hm.\n",
        "</think>",
        "\n\nLook.\n\n",
        "<tool_call>",
        call,
        "</tool_call>",
    ]
    template = read_template("qwen3_5_think", tmp_path).replace("<|im_end|>", "</s>")
    with agent_on(write_reciter(tmp_path, pieces, template)) as agent:
        answer, length, _ = agent.ask(max_tokens=40)
        for step in range(4):
            assert [block["type"] for block in answer["content"]] == ["thinking", "text", "tool_use"]
            agent.go_on(answer["content"], step)
            before, (answer, length, cached) = length + answer["usage"]["output_tokens"], agent.ask(max_tokens=40)
            assert cached >= before - PAGE_SIZE, step
