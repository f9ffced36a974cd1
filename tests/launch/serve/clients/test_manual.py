import subprocess
import sys

import pytest

from tests.support.engines import start
from tests.support.models.checkpoints import write_reciter
from tests.support.servers import examples_in, serving


@pytest.mark.slow
def test_each_clients_example_prints_an_answer(tmp_path):
    model, blocks = write_reciter(tmp_path, ["<|go|>", "The Nile."], "<|go|>"), examples_in("clients.md", "python")
    with start(model) as engine, serving(engine) as server:
        code = "\n".join(blocks).replace("30000", str(server.port))
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines() == ["The Nile."] * len(blocks) and len(blocks) >= 4
