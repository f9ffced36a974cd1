"""NCCL's variables, on local workers that pass for processes with GPUs."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from draftwood import ConfigError
from draftwood.cluster.executor import local
from draftwood.workers.distributed import nccl_settings
from draftwood.workers.distributed.nccl_settings import connect_with, limit_on_peers
from draftwood.workers.distributed.rendezvous import probe
from tests.support.drafters import Scripted
from tests.support.engines import processes_of, start, wait_until
from tests.support.models.checkpoints import oracle_greedy

GPU, PROMPT = torch.device("cuda"), [1, 2, 3]
SYS, PXB, OFF = "NCCL_P2P_LEVEL=SYS", "NCCL_P2P_LEVEL=PXB", "NCCL_P2P_DISABLE=1"


class Machine:
    def __init__(self, folder):
        self.folder, self.broken = folder, set()
        self.starts = []  # The workers of each, and the variables that they had.
        self.channels = {}  # Each worker's end of its socket to the controller.

    def connect(self, ranks):
        seen = " ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("NCCL_P2P"))
        self.starts.append((ranks, seen))
        probe("The probe", GPU, lambda: torch.tensor(seen not in self.broken), 1)

    def settings(self):
        return [seen for _, seen in self.starts]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """SM120 cards on an AMD host. A probe is garbled under the settings in `broken`."""
    machine, start_workers, run_worker = Machine(tmp_path), local.LocalExecutor.start, local.run_worker
    (tmp_path / "cpuinfo").write_text("vendor_id\t: AuthenticAMD\n")
    for name in "NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "user.conf"))
    monkeypatch.setattr(nccl_settings, "_SYSTEM_FILE", tmp_path / "system.conf")
    monkeypatch.setattr(nccl_settings, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(nccl_settings, "is_sm120", lambda _: True)

    def start_with(executor, resolved, ranks, setting):
        def run(resolved, rank, channel, connect_peers):
            def connect():
                if rank == ranks[0]:
                    with mock.patch.dict(os.environ):  # A new process would have a fresh one.
                        connect_with(setting, GPU, lambda: machine.connect([*ranks]))
                return connect_peers()

            machine.channels[rank] = channel
            run_worker(resolved, rank, channel, connect)

        monkeypatch.setattr(local, "run_worker", run)
        return start_workers(executor, resolved, ranks, setting)

    monkeypatch.setattr(local.LocalExecutor, "start", start_with)
    return machine


def test_the_setting_that_worked_is_reported_and_kept_for_later_workers(machine, tiny, caplog):
    machine.broken, expected = {SYS}, oracle_greedy(tiny, PROMPT, 8)
    with start(tiny, drafter=Scripted(texts=[PROMPT + expected])) as engine:
        (fallback,) = [line for line in processes_of(engine.stats())[0]["fallbacks"] if "NCCL" in line]
        assert fallback.startswith(f"The probe gave wrong values. The workers are started again with {PXB}")
        assert fallback in caplog.text
        machine.broken.add(PXB)
        machine.channels[0].hang_up()
        wait_until(lambda: len(machine.starts) == 5 and engine.generate(PROMPT, temperature=0).speculation.accepted)
        assert engine.generate(PROMPT, max_tokens=8, temperature=0).token_ids == expected
        assert processes_of(engine.stats())[0]["restarts"] == 1
    assert machine.starts == [([0, None], SYS), ([0, None], PXB), ([0], PXB), ([0], OFF), ([None], OFF)]


def test_a_new_drafter_keeps_the_ranks_setting_even_if_its_probe_fails(machine, tiny):
    with start(tiny, drafter=Scripted(), max_restarts=2) as engine:
        machine.broken = {SYS}
        machine.channels[None].hang_up()
        wait_until(lambda: engine.stats()["drafting"] == "drafter lost")
    assert machine.starts == [([0, None], SYS), ([None], SYS), ([None], SYS)]


@pytest.mark.parametrize(
    ("is_sm120", "vendor", "tried"),
    [(True, "AuthenticAMD", [SYS, PXB, OFF]), (True, "GenuineIntel", ["", OFF]), (False, "AuthenticAMD", ["", OFF])],
)
def test_advice_comes_after_the_last_setting(machine, tiny, monkeypatch, is_sm120, vendor, tried):
    monkeypatch.setattr(nccl_settings, "is_sm120", lambda _: is_sm120)
    (machine.folder / "cpuinfo").write_text(vendor)
    machine.broken = {"", SYS, PXB, OFF}
    with pytest.raises(ConfigError, match=r"gave wrong values.\n.*IOMMU"):
        start(tiny)
    assert machine.settings() == tried


@pytest.mark.parametrize("where", ["environment", "user.conf", "system.conf"])
@pytest.mark.parametrize(("own", "limits"), [(SYS, False), ("NCCL_P2P_DISABLE=0", False), (PXB, True), (OFF, True)])
def test_the_users_own_setting_stands(machine, tiny, monkeypatch, where, own, limits):
    if where == "environment":
        monkeypatch.setenv(*own.split("="))
    else:
        (machine.folder / where).write_text(f"# NCCL_P2P_DISABLE=1\n{own}\n")
    machine.broken = {"", own}
    with pytest.raises(ConfigError, match="unset NCCL_P2P_LEVEL and NCCL_P2P_DISABLE"):
        start(tiny)
    assert machine.settings() == [own if where == "environment" else ""]
    assert limit_on_peers() == (f"{own} is set" if limits else None)


def test_an_error_of_nccls_own_is_tried_again_and_then_rules_out_the_one_shot(machine):
    exchange = mock.Mock(side_effect=dist.DistBackendError("NCCL error\nLast error:\nCuda failure 217"))
    with mock.patch.dict(os.environ):
        with pytest.raises(ConfigError, match=r"It failed \(Cuda failure 217\)") as caught:
            connect_with(None, GPU, lambda: probe("It", GPU, exchange, 1))
        assert limit_on_peers() is None
    with mock.patch.dict(os.environ):
        assert connect_with(caught.value.safer_setting, GPU, limit_on_peers) == f"{PXB} is set"


def test_a_one_shot_that_breaks_the_device_asks_for_a_setting_that_rules_it_out(machine):
    with (
        pytest.raises(ConfigError, match=r"broke the device \(unspecified") as caught,
        nccl_settings.writing_to_peers(),
    ):
        raise torch.AcceleratorError("unspecified launch failure")
    with mock.patch.dict(os.environ):
        assert connect_with(caught.value.safer_setting, GPU, limit_on_peers) == f"{PXB} is set"
