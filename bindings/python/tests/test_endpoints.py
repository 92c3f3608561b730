"""Options, addresses, peers, jobs and the command."""

import pickle
import subprocess
import sys

import pytest
from rig import command, output_of

import byway

BYWAY = [sys.executable, "-m", "byway"]


def test_an_address_survives_each_of_its_forms(alone):
    endpoint, peer = alone
    address = endpoint.address
    forms = [pickle.loads(pickle.dumps(address)), bytes(address), f" {str(address).upper()}\r\n"]
    assert {byway.Address(form) for form in forms} == {address}
    assert {endpoint.add_peer(form) for form in forms} == {peer}
    assert str(address)[-32:] not in repr(address)
    for bad, cause in [("localhost:7000", "use connect"), (b"short", "64 bytes, not 5")]:
        with pytest.raises(ValueError, match=cause):
            endpoint.add_peer(bad)


def test_options_override_the_environment(monkeypatch):
    monkeypatch.setenv("BYWAY_BTL", "tcp:lo")
    for options, rail in [({}, "tcp"), ({"btl": None}, "tcp"), ({"btl": ["SM", "tcp:lo"]}, "sm")]:
        with byway.Endpoint(**options) as left, byway.Endpoint(**options) as right:
            assert left.transports_to(left.add_peer(right.address))[0].startswith(rail)


def test_a_bad_option_is_named():
    with pytest.raises(TypeError, match=r"no option `transport`.*btl"):
        byway.Endpoint(transport="sm")
    with pytest.raises(byway.UsageError, match="credit: `lots` is not a size"):
        byway.Endpoint(credit="lots")
    with pytest.raises(ValueError, match="secret phrase is empty"):
        byway.Endpoint(secret=" ")


def test_a_service_hears_of_its_clients(tmp_path):
    (tmp_path / "secret").write_text("open sesame\r\n")
    with byway.Endpoint(btl="sm", listen="127.0.0.1", secret_file=tmp_path / "secret") as server:
        (service,) = server.address.candidates
        with byway.Endpoint(btl="sm", secret="wrong") as client, pytest.raises(ConnectionError):
            client.connect(service)
        with byway.Endpoint(btl="sm", secret="open sesame") as client:
            client.send(client.connect(service), b"hello")
        text, status = server.recv_bytes()
        joined, left = server.event(), server.event()
        assert (text, joined.kind, joined.peer) == (b"hello", "joined", status.source)
        assert (left.kind, left.error.peer) == ("left", status.source)
        with pytest.raises(TimeoutError):
            server.event(timeout=0)


def test_a_peer_is_only_its_own_endpoints(pair):
    with pytest.raises(byway.UsageError, match="another endpoint's"):
        pair.here.send(pair.to_here, b"")
    with pytest.raises(TypeError, match="expected a Peer"):
        pair.here.send(0, b"")


@pytest.mark.parametrize("verb", ["cut_off", "remove_peer"])
def test_a_peer_that_is_sent_away_fails_what_waits_for_it(pair, verb):
    request = pair.here.start_recv(bytearray(1), pair.to_there)
    getattr(pair.here, verb)(pair.to_there)
    with pytest.raises(byway.PeerLostError) as caught:
        request.wait()
    assert caught.value.peer == pair.to_there
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_closing_fails_what_waits_and_can_be_repeated(alone):
    endpoint, peer = alone
    request = endpoint.start_recv(bytearray(1))
    endpoint.close()
    endpoint.close()
    for call in [request.wait, endpoint.event, endpoint.probe, lambda: endpoint.send(peer, b"")]:
        with pytest.raises(byway.ClosedError):
            call()


def test_telemetry_counts_what_was_sent(pair):
    before = pair.here.telemetry()["counters"]["protocols"]
    pair.here.send(pair.to_there, b"ping")
    after = pair.here.telemetry()["counters"]["protocols"]
    assert sum(after[way] - before[way] for way in ("inline", "eager")) == 1
    assert "# TYPE byway_" in pair.here.prometheus()


def test_the_ranks_of_a_job_exchange_messages_and_make_collectives():
    program = """
        import asyncio, numpy as np
        job = asyncio.run(byway.join_async(btl="sm"))
        rank, world = job.rank, job.world
        job.send((rank + 1) % 3, bytes([rank]))
        text, status = job.recv_bytes((rank - 1) % 3)
        assert world.peers.index(status.source) == text[0]

        grid = np.full((4, 4), rank + 1.0)
        world.allreduce(grid[:, 0], "product")
        world.broadcast(grid[:, 1], root=2)
        world.broadcast(grid[3], root=1)
        assert grid[0].tolist() == [6, 3, rank + 1, rank + 1] and grid[3, 3] == 2
        everyone = np.zeros((3, 4), np.int16)
        asyncio.run(world.allgather_async(np.full(4, rank, np.int16)[::2], everyone[:, ::2]))
        assert everyone[:, 2].tolist() == [0, 1, 2] and not everyone[:, 1].any()
        if rank:
            greatest = np.array([rank])
            job.group([1, 2], rank - 1).allreduce(greatest, "max")
            assert greatest == [2]
        world.barrier()
        job.close()
        os.write(1, b"%d" % rank)
    """
    assert sorted(output_of([*BYWAY, "run", "-n", "3", "--", *command(program)])) == list("012")


def test_a_job_refuses_a_rank_that_it_lacks():
    with byway.join(btl="sm") as job:
        for rank in (1, -1):
            with pytest.raises(byway.RangeError):
                job.send(rank, b"")


def test_the_command_starts_copies_of_itself_and_gives_its_status():
    rows = output_of(
        [*BYWAY, "bench", "latency", "--btl", "sm", "--sizes", "8", "--ms", "5", "--csv"]
    )
    assert "latency,8," in rows
    assert output_of([*BYWAY, "--version"]).split() == ["byway", byway.__version__]
    assert subprocess.run([*BYWAY, "run", "-n", "1", "--", "false"], timeout=60).returncode == 1
    assert subprocess.run([*BYWAY, "no-such-command"], timeout=60).returncode == 2
