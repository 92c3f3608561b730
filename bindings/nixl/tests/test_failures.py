"""Agents that are killed, stopped or restarted."""

import gc
import itertools
import os
import threading
import time

import numpy as np
import pytest
from rig import RELEASE, Node, errors, release, until

VERBS = pytest.mark.parametrize("verb", ["READ", "WRITE"])
# `make test-ecosystem` kills each end 100 times.
KILLS = int(os.environ.get("NIXL_TEST_KILLS", "3"))
LARGE = {"layers": 2, "pages": 256, "page": 16384}


def resources():
    """This process's descriptors, and its resident MiB."""
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return len(os.listdir("/proc/self/fd")), resident / 2**20


def repeat_without_growth(round_):
    round_(0)
    round_(1)
    descriptors, memory = resources()
    for number in range(KILLS):
        round_(number)
    until(lambda: resources()[0] <= descriptors and resources()[1] < memory + 8)


def test_a_killed_owner_is_reported_and_its_successor_takes_its_name(btl, child):
    origin = Node("origin", btl, **LARGE)
    origin.fill(1)

    def kill_one(number):
        owner = child("owner", **LARGE)
        origin.meet(owner.card())
        handle = origin.prepare(["READ", "WRITE"][number % 2], "owner")
        origin.run(handle)
        killer = threading.Timer(0.003 * (number % 5), owner.kill)

        def transfer_until_it_fails():
            killer.start()
            while True:
                origin.run(handle)

        with pytest.raises(errors.nixlRemoteDisconnectError):
            transfer_until_it_fails()
        killer.join()
        assert release(handle)
        # Since 1.5, NIXL leaves it to the program to drop the agent.
        assert origin.agent.check_remote_metadata("owner") == (RELEASE >= "1.5")
        if RELEASE >= "1.5":
            origin.agent.remove_remote_agent("owner")

    repeat_without_growth(kill_one)


def test_an_owner_outlives_origins_that_are_killed_in_mid_transfer(btl, child):
    owner = Node("owner", btl, **LARGE)
    owner.fill(1)

    def kill_one(number):
        origin = child("origin", **LARGE)
        origin.meet(owner.card())
        origin.begin("move_for_ever", ["READ", "WRITE"][number % 2], "owner")
        assert owner.hear()[0] == ("origin", b"begun")
        time.sleep(0.003 * (number % 5))
        origin.kill()

    repeat_without_growth(kill_one)
    for layer in owner.layers:
        owner.agent.deregister_memory(layer)


def test_the_old_metadata_of_a_dead_agent_fails_each_time_it_is_loaded(btl, child):
    origin, owner = Node("origin", btl), child("owner")
    card = owner.card()
    owner.kill()
    for _ in range(2):
        origin.meet(card)
        with pytest.raises(errors.nixlRemoteDisconnectError):
            origin.move("READ", "owner")
    origin.meet(card)
    with pytest.raises(errors.nixlRemoteDisconnectError):
        origin.agent.make_connection("owner")


@pytest.mark.parametrize("btl", ["tcp"])
def test_an_agent_whose_connection_broke_is_reached_again_by_its_old_metadata(btl, child):
    origin, owner = Node("origin", btl), child("owner")
    card = owner.card()
    origin.meet(card)
    origin.move("READ", "owner")
    owner.fill(2)
    owner.cut_connections()
    # This shows that the break has been noticed, and leaves the attachments as they were.
    until(lambda: not origin.has_connection("owner"))
    origin.move("READ", "owner")
    assert np.array_equal(origin.cache, owner.contents()[::-1])
    assert origin.has_connection("owner")


@pytest.mark.parametrize("btl", ["tcp"])
def test_notifications_alone_mend_a_connection_that_broke(btl, child):
    origin, owner = Node("origin", btl), child("owner")
    origin.meet(owner.card())
    origin.agent.make_connection("owner")
    origin.notify("owner", b"before")
    owner.hear()
    owner.cut_connections()
    until(lambda: not origin.has_connection("owner"))
    until(lambda: origin.has_connection("owner"))
    origin.notify("owner", b"after")
    until(lambda: ("origin", b"after") in owner.poll())


def test_lone_notifications_to_a_dead_agent_keep_failing(btl, child):
    origin, owner = Node("origin", btl), child("owner")
    origin.meet(owner.card())
    origin.notify("owner", b"lease")
    owner.hear()
    owner.kill()
    until(lambda: not origin.has_connection("owner"))
    for _ in range(20):
        assert not origin.has_connection("owner")
        time.sleep(0.002)


def test_an_old_handle_does_not_drop_a_restarted_agent(btl, child):
    origin, owner = Node("origin", btl), child("owner")
    origin.meet(owner.card())
    owner.stop()
    handle = origin.prepare("READ", "owner")
    assert origin.agent.transfer(handle) == "PROC"
    owner.kill()
    origin.agent.remove_remote_agent("owner")
    owner = child("owner")
    owner.fill(2)
    origin.meet(owner.card())
    with pytest.raises((errors.nixlNotFoundError, errors.nixlCancelledError)):
        origin.finish(handle)
    origin.move("READ", "owner")
    assert np.array_equal(origin.cache, owner.contents()[::-1])


def test_a_stopped_agent_holds_up_no_call_and_no_other_agent(btl, child):
    origin, stopped, other = Node("origin", btl), child("stopped"), Node("other", btl)
    origin.fill(1)
    card = stopped.card()
    stopped.stop()
    origin.meet(card)
    origin.meet(other.card())
    kept, dropped = (origin.prepare("WRITE", "stopped", [i], [i], b"%d" % i) for i in (1, 2))
    assert origin.agent.transfer(kept) == origin.agent.transfer(dropped) == "PROC"
    origin.notify("stopped", b"lone")
    origin.move("WRITE", "other")
    assert release(dropped)

    stopped.resume()
    assert sorted(stopped.hear(2)) == [("origin", b"1"), ("origin", b"lone")]
    origin.finish(kept)
    assert np.array_equal(stopped.contents()[1], origin.cache[1])
    assert not stopped.contents()[2].any()


@VERBS
def test_nothing_moves_once_a_release_has_succeeded(btl, child, verb):
    origin, owner = Node("origin", btl, **LARGE), child("owner", **LARGE)
    origin.meet(owner.card())
    origin.move(verb, "owner")
    origin.fill(1)
    owner.fill(2)
    handle = origin.prepare(verb, "owner")
    origin.agent.transfer(handle)
    until(lambda: release(handle))
    origin.fill(3)
    owner.fill(4)
    before = origin.cache.copy(), owner.contents()
    origin.notify("owner", b"behind it")
    owner.hear()
    assert np.array_equal(origin.cache, before[0])
    assert np.array_equal(owner.contents(), before[1])
    origin.move(verb, "owner")


def stall_a_write(origin, owner):
    """Stops the owner in mid-transfer, and gives a handle whose release has been refused."""
    origin.meet(owner.card())
    origin.move("WRITE", "owner")
    pauses = itertools.cycle(range(20))

    def refused_handle():
        """An abort waits only for an owner that was stopped in mid-transfer."""
        handle = origin.prepare("WRITE", "owner")
        origin.agent.transfer(handle)
        time.sleep(next(pauses) / 4000)
        owner.stop()
        time.sleep(0.02)
        return owner.resume() if release(handle) else handle

    return until(refused_handle)


@pytest.mark.parametrize("btl", ["tcp"])
def test_a_release_fails_while_a_stopped_owner_could_still_take_the_bytes(btl, child):
    origin, owner = Node("origin", btl, **LARGE), child("owner", **LARGE)
    handle = stall_a_write(origin, owner)
    with pytest.raises(errors.nixlRepostActiveError):
        origin.agent.transfer(handle)

    # NIXL lets only the first release fail, so the second must wait.
    start = time.monotonic()
    with owner.resuming_after(0.3):
        assert release(handle)
        assert time.monotonic() - start >= 0.3
    origin.fill(1)
    origin.move("WRITE", "owner")
    assert np.array_equal(owner.contents(), origin.cache[::-1])


def test_deregistering_waits_for_a_stopped_origin_that_has_used_the_memory(btl, child):
    owner, origin = Node("owner", btl), child("origin")
    origin.meet(owner.card())
    origin.move("WRITE", "owner")
    origin.stop()
    start = time.monotonic()
    with origin.resuming_after(0.2):
        owner.agent.deregister_memory(owner.layers[0])
        assert time.monotonic() - start >= 0.2


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("BYWAY_CLOSE_TIMEOUT", "200ms")


@pytest.mark.parametrize("btl", ["tcp"])
@pytest.mark.parametrize("way", ["release", "deregister"])
@pytest.mark.usefixtures("impatient")
def test_an_owner_that_stays_stopped_in_mid_write_is_cut_off(btl, child, capfd, way):
    origin, owner = Node("origin", btl, **LARGE), child("owner", **LARGE)
    handle = stall_a_write(origin, owner)
    if way == "deregister":
        for layer in origin.layers:
            origin.agent.deregister_memory(layer)
    assert release(handle)
    assert capfd.readouterr().err.count("cuts it off") == 1
    if way == "release":
        owner.resume()
        origin.fill(1)
        origin.move("WRITE", "owner")
        assert np.array_equal(owner.contents(), origin.cache[::-1])


@pytest.mark.parametrize("way", ["deregister", "destroy"])
@pytest.mark.usefixtures("impatient")
def test_an_origin_that_stays_stopped_is_cut_off(btl, child, capfd, way):
    owner, origin, other = Node("owner", btl), child("origin"), Node("other", btl)
    for node in origin, other:
        node.meet(owner.card())
        node.move("WRITE", "owner")
    origin.notify("owner", b"last words")
    origin.move("WRITE", "owner")
    origin.stop()
    if way == "destroy":
        owner.close()
        gc.collect()
    else:
        owner.agent.deregister_memory(owner.layers[0])
        assert owner.hear() == [("origin", b"last words")]
        other.move("WRITE", "owner", [0], [owner.count - 1])
    assert capfd.readouterr().err.count("cuts it off") == 1

    origin.resume()
    origin.fill(1)
    assert not origin.can_move("WRITE", "owner", [0], [0])
    assert not owner.cache.any()
