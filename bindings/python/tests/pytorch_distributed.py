"""PyTorch's back end. Only `make test-ecosystem` has PyTorch, so it alone names this."""

import subprocess
import sys
from pathlib import Path

import pytest
from rig import output_of

RANKS = Path(__file__).with_name("torch_ranks.py")


@pytest.fixture(autouse=True)
def _traffic_stays_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("BYWAY_BTL", "sm")


def torchrun(ranks, *programs):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    assert output_of([*launcher, *options, RANKS, *programs]).count("passed") == ranks


def test_a_model_trains_to_the_same_weights_as_on_gloo():
    torchrun(2, "training", "overlap")


@pytest.mark.parametrize(("ranks", "btl"), [(2, "sm"), (3, "tcp:lo")])
def test_each_call_gives_what_gloo_does(monkeypatch, ranks, btl):
    monkeypatch.setenv("BYWAY_BTL", btl)
    torchrun(ranks, "calls", "beyond_gloo", "groups")


def test_mistakes_and_silence_are_exceptions_and_the_job_can_start_again():
    torchrun(2, "mistakes", "timeouts", "restart")


def test_a_death_in_training_is_an_exception():
    torchrun(2, "death")


def test_a_program_that_does_not_ask_for_byway_is_left_alone():
    program = """if True:
        import sys, torch.distributed as dist
        assert "byway" in dist.Backend.backend_list
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo"
        dist.destroy_process_group()
        assert "byway" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, b"")
    output_of([sys.executable, "-c", "import byway, sys; assert 'torch' not in sys.modules"])
