import os
from pathlib import Path

import pytest

from tests.support.checkpoints import FAMILIES, write_model, write_thinker

# Ray's workers import the scripted drafters by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return {family: write_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="session")
def tiny(families):
    """A Llama without a tokenizer or an end token."""
    return families["llama"]


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("draft"), blur=0.1)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    """The same Llama with a tokenizer of bytes and a chat template."""
    return write_model(tmp_path_factory.mktemp("chat"), tokenizer=True)


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def ray_cluster():
    """One private cluster for a module's engines, which saves starting one for each."""
    from draftwood.cluster.ray_cluster import connected

    with connected(None, gpus=0):
        yield
