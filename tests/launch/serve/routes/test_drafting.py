"""What callers and operators can tell the drafter over HTTP."""

import shutil

import pytest

from draftwood import EngineConfig
from draftwood.launch.serve.keys import for_serving
from tests.support.engines import start, user
from tests.support.servers import Server, serving

FIELDS = {"max_tokens": 60, "temperature": 2, "seed": 1, "logit_bias": {str(token): 100 for token in range(90)}}


def test_openais_client_sends_a_prediction(tiny_chat):
    with (
        start(tiny_chat, speculative_algorithm="NGRAM", speculative_answer_scope="salt") as engine,
        serving(engine) as server,
    ):

        def ask(**more):
            return server.client.chat.completions.create(model="any", messages=user("Go"), **FIELDS, **more)

        text = ask().choices[0].message.content
        for content in text, [{"type": "text", "text": part} for part in (text[:9], text[9:])]:
            reply = ask(prediction={"type": "content", "content": content})
            assert reply.choices[0].message.content == text
            assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 45


@pytest.mark.parametrize(("given", "shares_a_key"), [("auto", False), ("key", True)])
def test_a_server_reuses_answers_within_a_salt_and_never_across_keys(tiny_chat, given, shares_a_key):
    def reuses(key, **fields):
        answer = Server(server.port, key).json("/v1/completions", {"prompt": "Go", **FIELDS, **fields})
        return answer["speculation"]["accept_length"] > 6

    scope = for_serving(EngineConfig(speculative_answer_scope=given)).speculative_answer_scope
    settings = {"speculative_algorithm": "NGRAM", "speculative_answer_scope": scope, "api_key": ("one", "two")}
    with start(tiny_chat, **settings) as engine, serving(engine) as server:
        assert [reuses(key) for key in ("one", "two", "one")] == [False, False, shares_a_key]
        salts = [("one", "a"), ("one", "b"), ("two", "a"), ("one", "a")]
        assert [reuses(key, cache_salt=salt) for key, salt in salts] == [False, False, False, True]
        Server(server.port, "two").json("/flush_cache")
        assert not reuses("one", cache_salt="a")


def test_a_swap_may_name_only_the_folders_that_are_allowed(tiny_chat, random_drafters, tmp_path):
    inside, outside = shutil.copytree(random_drafters["DDTREE"], tmp_path / "allowed/new"), random_drafters["DDTREE"]
    (tmp_path / "allowed/link").symlink_to(outside)
    shutil.copytree(outside, tmp_path / "allowed-not")
    settings = {"speculative_algorithm": "NGRAM", "speculative_allowed_dirs": tmp_path / "allowed"}
    with start(tiny_chat, **settings) as engine, serving(engine) as server:
        strays = [outside, "org/model", "\0", "a" * 5000]
        strays += [
            f"{tmp_path}/allowed{rest}" for rest in ("/link", "-not", "/../allowed-not", "/absent", "/new/config.json")
        ]
        refusals = {server.send("/speculation", {"draft_model_path": path, "enabled": False}) for path in strays}
        ((status, text),) = refusals
        assert status == 400 and "--speculative-allowed-dirs" in text
        assert server.send("/speculation", {"draft_model_path": ""})[0] == 400
        assert (server.stats()["drafter"]["algorithm"], server.stats()["drafting"]) == ("NGRAM", "on")

        stats = server.json("/speculation", {"draft_model_path": str(inside), "algorithm": "dflash", "enabled": False})
        assert (stats["drafter"]["algorithm"], stats["drafting"]) == ("DFLASH", "switched off")


def test_by_default_a_server_swaps_nothing(tiny_chat, random_drafters):
    with start(tiny_chat, speculative_algorithm="NGRAM") as engine, serving(engine) as server:
        for body in {"draft_model_path": random_drafters["DDTREE"]}, {"algorithm": "NGRAM"}:
            status, text = server.send("/speculation", body)
            assert status == 400 and "start it with --speculative-allowed-dirs" in text
