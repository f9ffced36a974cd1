import json

import pytest

from draftwood import RequestError
from draftwood.launch.serve.routes.response_store import GoneError, Recall, ResponseStore


def said(text):
    return {"role": "user", "content": text}


def put(store, name, inputs, tenant="", answer="Hi"):
    message = {"id": f"msg_{name}_0", "type": "message", "content": [{"text": answer, "logprobs": iter([1])}]}
    store.put(tenant, inputs, {"id": f"resp_{name}", "output": [message]})


def test_the_least_recently_used_response_goes_first():
    store = ResponseStore(35_000)
    for name in "abc":
        put(store, name, [said(name * 10_000)])
    store.get("", "resp_a")
    put(store, "d", [said("d" * 10_000)])
    assert [name for name in "abcd" if store.get("", f"resp_{name}")] == [*"acd"] and store.size <= 35_000


def test_a_busy_key_does_not_push_out_a_quiet_one():
    store = ResponseStore(50_000)
    put(store, "old", [said("a" * 10_000)], "quiet")
    for number in range(50):
        put(store, number, [said(f"{number:10000}")], "busy")
    assert store.get("quiet", "resp_old") and store.get("busy", "resp_49") and not store.get("busy", "resp_0")


def test_a_conversation_is_held_once_and_outlives_its_first_turns():
    store, items = ResponseStore(), []
    for turn in range(30):
        put(store, turn, [*items, said(f"{turn:10000}")])
        items = Recall(store, "").conversation(f"resp_{turn}")
    assert len(items) == 60 and 300_000 < store.size < 400_000
    assert all(store.delete("", f"resp_{turn}") for turn in range(29))
    assert Recall(store, "").conversation("resp_29") == items
    assert store.delete("", "resp_29") and store.size == 0


def test_logprobs_are_not_kept():
    put(store := ResponseStore(), "a", [])
    assert json.loads(store.get("", "resp_a").body)["output"][0]["content"] == [{"text": "Hi", "logprobs": []}]


@pytest.mark.parametrize("item_id", ["msg_a_1", "msg_a_-1", "rs_a_0", "msg_b_0", "msg_a", ""])
def test_an_item_is_found_by_its_whole_id_alone(item_id):
    put(store := ResponseStore(), "a", [said("x")])
    assert Recall(store, "").item("msg_a_0")["content"][0]["text"] == "Hi"
    with pytest.raises(GoneError, match="not found"):
        Recall(store, "").item(item_id)


def test_references_cannot_stand_for_more_than_a_body_could_hold():
    put(store := ResponseStore(), "a", [], answer="a" * (1 << 20))
    recall = Recall(store, "")
    with pytest.raises(RequestError, match="exceed the limit"):
        for _ in range(33):
            recall.item("msg_a_0")
