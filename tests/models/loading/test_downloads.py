"""A gated model, from a stand-in for the Hub. Its client reads the environment once, so each case has a process."""

import os
import subprocess
import sys

import pytest

from tests.support.hub import NAME, TOKEN, serving_hub

CODE = f"""
import sys
from draftwood import ConfigError
from draftwood.models.loading.checkpoint import Checkpoint
try:
    print((checkpoint := Checkpoint.locate({NAME!r})).small_files().name, len(checkpoint.weight_names()))
    if sys.argv[1:]:
        print(len(checkpoint.weight_files(sys.argv[1])), "files")
except ConfigError as error:
    print(error)
"""


@pytest.fixture
def locate(tiny, tmp_path):
    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), **variables}
        return subprocess.check_output([sys.executable, "-c", CODE, *arguments], env=environment, text=True)

    with serving_hub(tiny) as hub:
        yield run


@pytest.mark.parametrize(
    ("variables", "advice"), [({}, "then set HF_TOKEN"), ({"HF_TOKEN": "hf_other"}, "your token belongs")]
)
def test_a_gated_model_says_what_is_missing(locate, variables, advice):
    said = locate(**variables)
    assert f"{NAME} is gated. Accept its terms" in said and advice in said and "hf_other" not in said


def test_offline_it_knows_of_weights_that_only_other_nodes_have(locate):
    online = locate(HF_TOKEN=TOKEN)
    offline = locate(".", HF_HUB_OFFLINE="1")
    assert offline.startswith(online) and f"run `hf download {NAME}` on that node" in offline


def test_a_drafter_that_borrows_the_embedding_downloads_only_its_file(locate, tmp_path):
    assert locate("embed_tokens", HF_TOKEN=TOKEN).endswith("1 files\n")
    assert len([*tmp_path.rglob("*.safetensors")]) == 1
