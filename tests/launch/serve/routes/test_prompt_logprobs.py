"""A prompt's logprobs in the shapes of OpenAI, vLLM and SGLang."""

import json

import pytest
from tokenizers import processors

from tests.support.engines import start, user
from tests.support.models.checkpoints import byte_tokenizer, oracle_logits
from tests.support.servers import serving

TEXT = "A prompt that is longer than a page, and than a chunk."
IDS = byte_tokenizer().encode(TEXT)
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_chat):
    with start(tiny_chat, chunked_prefill_size=20) as engine, serving(engine) as server:
        yield server


def expected(model, tokens):
    """[tokens - 1, vocabulary], and each token's own."""
    rows = oracle_logits(model, tokens[:1], tokens[1:]).log_softmax(dim=1)
    return rows, pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=2e-3)


@pytest.mark.parametrize("prompt", [TEXT, IDS, [TEXT, TEXT], [IDS, IDS]], ids=["text", "ids", "texts", "lists"])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_puts_the_prompt_before_each_answer(server, tiny_chat, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "n": 2, "seed": 1, "logprobs": 2, "return_token_ids": True}
    plain, echoed = (server.json(COMPLETIONS, body | {"echo": echo}) for echo in (False, True))
    chunks = [chunk["choices"][0] for chunk in server.events(COMPLETIONS, body | {"echo": True})]
    assert echoed["usage"]["completion_tokens"] == max_tokens * len(echoed["choices"])
    for answer, choice in zip(plain["choices"], echoed["choices"], strict=True):
        found, (rows, own) = choice["logprobs"], expected(tiny_chat, IDS + answer["token_ids"])
        assert (choice["text"], choice["finish_reason"]) == (TEXT + answer["text"], "length")
        assert found["tokens"][: len(TEXT)] == [*TEXT] and found["text_offset"][: len(TEXT)] == [*range(len(TEXT))]
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None and found["token_logprobs"][1:] == own
        tops = [value for top in found["top_logprobs"][1:] for value in top.values()]
        assert tops == pytest.approx(rows.topk(2).values.flatten().tolist(), abs=2e-3)
        assert "prompt_logprobs" not in choice

        parts = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"] and parts[-1]["finish_reason"] == "length"
        joined = {key: [each for part in parts[:-1] for each in part["logprobs"][key]] for key in found}
        assert (joined["tokens"], joined["text_offset"]) == (found["tokens"], found["text_offset"])
        assert joined["token_logprobs"][1:] == own


def test_echo_alone_gives_text_and_splits_no_character(server):
    *head, last = byte_tokenizer().encode("a é")
    fields = {"model": "", "echo": True, "max_tokens": 1, "logit_bias": {last: 100}}
    [choice] = server.client.completions.create(prompt=head, **fields).choices
    assert (choice.text, choice.logprobs) == ("a é", None)


def test_offsets_point_into_the_text_if_the_tokenizer_adds_a_start_token(tiny_chat, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.save_pretrained(tmp_path)
    with start(tiny_chat, tokenizer_path=str(tmp_path)) as engine, serving(engine) as server:
        [choice] = server.client.completions.create(model="", prompt="ab", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("ab", ["<s>", "a", "b"], [0, 0, 1])


def assert_as_vllm(found, model, tokens, count):
    rows, own = expected(model, tokens)
    assert (
        found[0] is None and [entry[str(t)]["logprob"] for entry, t in zip(found[1:], tokens[1:], strict=True)] == own
    )
    for entry, token, row in zip(found[1:], tokens[1:], rows, strict=True):
        assert {*map(int, entry)} == {token, *row.topk(count).indices.tolist()}
        for key, facts in entry.items():
            assert facts["rank"] == pytest.approx((row >= row[int(key)]).sum().item(), abs=int(facts["rank"] > count))
            assert facts["decoded_token"] == byte_tokenizer().decode([int(key)])


def test_vllms_field_is_in_each_completion_and_beside_a_chats_choices(server, tiny_chat):
    tokens, body = IDS[:8], {"prompt_logprobs": 1, "max_tokens": 1, "n": 2}
    for choice in server.json(COMPLETIONS, body | {"prompt": tokens, "echo": True, "logprobs": 3})["choices"]:
        assert_as_vllm(choice["prompt_logprobs"], tiny_chat, tokens, 1)
        assert len(choice["logprobs"]["top_logprobs"][1]) == 3
    first = server.events(COMPLETIONS, body | {"prompt": tokens})[0]
    assert_as_vllm(first["choices"][0]["prompt_logprobs"], tiny_chat, tokens, 1)

    tokens = byte_tokenizer().apply_chat_template(user("Hi"), add_generation_prompt=True, return_dict=False)
    for answer in server.json(CHAT, body := body | {"messages": user("Hi")}), server.events(CHAT, body)[0]:
        assert_as_vllm(answer["prompt_logprobs"], tiny_chat, tokens, 1)


@pytest.mark.parametrize("first", [0, 20, len(IDS) - 1, len(IDS)])
@pytest.mark.parametrize("count", [0, 2])
def test_sglang_lists_the_tokens_from_its_start_on_and_the_first_has_no_logprob(server, tiny_chat, first, count):
    body = {"text": TEXT, "return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": first}
    body["sampling_params"] = {"max_new_tokens": count}
    rows, _ = expected(tiny_chat, IDS)
    for answer in server.json("/generate", body), *server.events("/generate", body):
        found, tops = (answer["meta_info"][f"input_{kind}_logprobs"] for kind in ("token", "top"))
        assert [entry[1:] for entry in found] == [[*pair] for pair in zip(IDS[first:], TEXT[first:], strict=True)]
        assert not found or found[0][0] is tops[0] is None
        for (logprob, token, _), top, row in zip(found[1:], tops[1:], rows[first:], strict=True):
            assert logprob == pytest.approx(row[token].item(), abs=2e-3)
            assert [entry[1] for entry in top] == row.topk(2).indices.tolist()
    assert len(answer["meta_info"]["output_token_logprobs"]) == count
    assert (
        "input_token_logprobs"
        not in server.json("/generate", body | {"return_logprob": False, "top_logprobs_num": 0})["meta_info"]
    )


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, {"messages": user("Hi"), "echo": True}, "echo"),
        (CHAT, {"messages": user("Hi"), "prompt_logprobs": -1}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": "Hi", "echo": "yes"}, "echo"),
        (COMPLETIONS, {"prompt": "Hi", "echo": True, "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": "Hi", "echo": True, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (COMPLETIONS, {"prompt": "Hi", "echo": True, "logprobs": True, "top_logprobs": "2"}, "top_logprobs"),
        (COMPLETIONS, {"prompt": "Hi", "echo": True, "logprobs": 1, "logprob_start_len": 1}, "logprob_start_len"),
        ("/generate", {"text": "Hi", "return_logprob": True, "logprob_start_len": 3}, "logprob_start_len"),
        (
            "/generate",
            {"text": "Hi", "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 21},
            "top_logprobs_num",
        ),
    ],
)
def test_a_refusal_names_the_field(server, path, body, field):
    status, text = server.send(path, body)
    assert (status, json.loads(text)["error"]["param"]) == (400, field)
