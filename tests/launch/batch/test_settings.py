"""Which settings make a batch job's rows stale."""

from draftwood import EngineConfig
from draftwood.cluster.resolve import fingerprint_of


def test_the_templates_defaults_change_the_fingerprint_and_the_origins_do_not(tiny_chat):
    def fingerprint(**settings):
        return fingerprint_of(EngineConfig(model=tiny_chat, **settings))

    assert fingerprint() == fingerprint(allowed_origins="*") == fingerprint(default_chat_template_kwargs={})
    on, off = (fingerprint(default_chat_template_kwargs={"enable_thinking": thinks}) for thinks in (True, False))
    assert len({fingerprint(), on, off}) == 3
