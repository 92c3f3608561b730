//! What an endpoint tells an operator: exact counts at both ends, errors, queues, and the log.

#[path = "library/rig/watchdog.rs"]
mod watchdog;

use std::collections::BTreeSet;
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use byway::telemetry::{PeerTelemetry, WindowBytes};
use byway::{
    Address, Atomics, Config, Endpoint, Error, Event, Op, Pages, Paging, Peer, PortOptions,
    RailCounters, RailState, Rights, Tag, Telemetry, Transfer, Transport,
};
use byway_btl::verbs::Verbs;
use byway_verbs::fake::{Fabric, Model};

const TAG: Tag = Tag(1);
const LONG: usize = 1 << 20;

fn open(transports: &[Transport]) -> Endpoint {
    watchdog::start();
    let mut config = Config::default();
    config.transports = transports.into();
    Endpoint::open(&config).unwrap()
}

fn loopback() -> Transport {
    Transport::Tcp(Some("lo".into()))
}

fn card(fabric: &Fabric, n: u8) -> Transport {
    let (fabric, name) = (fabric.clone(), format!("fake{n}"));
    Transport::external("a fake card", move || {
        Ok(Box::new(Verbs::open(&fabric, Some(&name), &PortOptions::default())?))
    })
}

/// An endpoint, and the peer that it is connected to.
struct Side {
    end: Endpoint,
    peer: Peer,
}

fn pair(transports: [&[Transport]; 2]) -> [Side; 2] {
    let [near, far] = transports.map(open);
    let peers = [near.add_peer(&far.address()), far.add_peer(&near.address())];
    let sides = [Side { end: near, peer: peers[0] }, Side { end: far, peer: peers[1] }];
    sides.iter().for_each(|side| _ = side.end.transports_to(side.peer).unwrap());
    sides
}

fn over(transport: Transport) -> [Side; 2] {
    pair([std::slice::from_ref(&transport); 2])
}

/// Two sides with so many fake cards each.
fn over_cards(count: u8) -> [Side; 2] {
    let fabric = Fabric::new((0..2 * count).map(Model::roce));
    let cards = Vec::from_iter((0..2 * count).map(|n| card(&fabric, n)));
    pair(cards.split_at(count.into()).into())
}

/// Pairs on `sm`, on TCP, on one card and on two.
fn networks() -> [[Side; 2]; 4] {
    [over(Transport::Sm), over(loopback()), over_cards(1), over_cards(2)]
}

impl Side {
    fn entry(&self) -> PeerTelemetry {
        self.end.telemetry().peer(self.peer).expect("it is connected").clone()
    }

    /// One count, summed over the lanes.
    fn sum(&self, count: impl Fn(&RailCounters) -> u64) -> u64 {
        self.entry().lanes.iter().map(|lane| count(&lane.counters)).sum()
    }

    /// Sends to a receive that is posted first, so that the fast paths are taken if they can be.
    fn carry(&self, far: &Self, len: usize) {
        let receive = far.end.start_recv((far.peer, TAG), vec![0_u8; len]);
        self.end.send((self.peer, TAG), &vec![7_u8; len]).unwrap();
        assert_eq!(receive.finish().0.unwrap().len, len);
    }

    /// Whether all that has left by each lane has arrived by the other end of that lane.
    fn is_heard_by(&self, far: &Self) -> bool {
        let theirs = far.entry().lanes;
        self.entry().lanes.iter().all(|lane| {
            let other = theirs.iter().find(|it| it.counters.name == lane.remote_rail).unwrap();
            let (out, into) = (&lane.counters, &other.counters);
            (out.fragments, out.fragment_bytes) == (into.received_fragments, into.received_bytes)
                && (out.put_bytes, out.get_bytes) == (into.peer_put_bytes, into.peer_get_bytes)
                && out.mapped_out_bytes == into.mapped_in_bytes
        })
    }
}

/// Returns once `is_so` holds. The watchdog bounds the wait.
fn eventually(mut is_so: impl FnMut() -> bool) {
    while !is_so() {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn agree([near, far]: &[Side; 2]) {
    eventually(|| near.is_heard_by(far) && far.is_heard_by(near));
}

fn parts(bytes: WindowBytes) -> [u64; 3] {
    [bytes.read, bytes.written, bytes.accumulated]
}

fn next_departure(endpoint: &Endpoint) -> (Peer, Error) {
    loop {
        if let Event::Left(peer, why) = endpoint.event().unwrap() {
            return (peer, why);
        }
    }
}

#[test]
fn eager_messages_are_counted_to_the_byte_whether_or_not_a_receive_awaits_them() {
    for sides @ [near, far] in &networks() {
        let lengths = [0, 8, 8, 1000, 20_000, 8];
        lengths.into_iter().for_each(|len| near.carry(far, len));
        lengths
            .into_iter()
            .for_each(|len| near.end.send((near.peer, TAG), &vec![0_u8; len]).unwrap());
        eventually(|| far.entry().activity.queues.unexpected == 6);
        lengths.into_iter().for_each(|_| _ = far.end.recv_vec(TAG, LONG).unwrap());
        far.carry(near, 5);

        assert_eq!(near.sum(|it| it.fragment_bytes), 2 * 21_024);
        assert_eq!(far.sum(|it| it.received_bytes), 2 * 21_024);
        assert_eq!(near.sum(|it| it.received_bytes), 5);
        assert_eq!(far.end.telemetry().totals.queues.unexpected, 0);
        agree(sides);
    }
}

#[test]
fn counts_outlast_the_wrap_of_the_credit() {
    let [near, far] = &over(Transport::Sm);
    let (bytes, mut buffer) = ([0_u8; 8000], [0_u8; 8000]);
    for _ in 0..550_000 {
        near.end.send((near.peer, TAG), &bytes).unwrap();
        far.end.recv((far.peer, TAG), &mut buffer).unwrap();
    }
    assert_eq!(far.sum(|it| it.received_bytes), 4_400_000_000);
}

#[test]
fn a_rendezvous_is_counted_on_the_same_lanes_at_both_ends_and_timed_at_its_receiver() {
    for sides @ [near, far] in &networks() {
        (0..3).for_each(|_| near.carry(far, LONG));
        agree(sides);
        // The payloads of an RTS and of a CTS are keys.
        let keys =
            far.sum(|it| it.received_bytes + it.get_bytes + it.peer_put_bytes) - 3 * LONG as u64;
        assert!(keys < 500, "{keys}");
        let times = far.entry().activity.times.rendezvous;
        assert_eq!((times.count, times.buckets.last().unwrap().count), (3, 3));
        assert!(times.seconds > 0.0 && times.buckets.is_sorted_by_key(|it| it.count));
        assert_eq!(near.entry().activity.times.rendezvous.count, 0);
    }
}

#[test]
fn an_owner_that_makes_no_call_learns_what_was_done_to_its_windows() {
    for (network, sides @ [near, far]) in networks().iter().enumerate() {
        let mappable = far.end.window(LONG).unwrap();
        let private = far.end.window_from(vec![0_u8; LONG], Atomics::Lock).unwrap();
        let keys = [mappable.key(.., Rights::all()), private.key(.., Rights::all())];
        let remotes = keys.map(|key| near.end.attach(key.unwrap().as_bytes()).unwrap());
        for remote in &remotes {
            near.end.put(remote, 0, &vec![1_u8; LONG]).unwrap();
            near.end.put_signal(remote, 64, &[1_u8; 24], (0, Op::Sum, 1)).unwrap();
            near.end.get(remote, 0, &mut vec![0_u8; 100_000]).unwrap();
            near.end.accumulate(remote, 0, Op::Sum, &[1_u32; 10]).unwrap();
            near.end.fetch_op(remote, 0, Op::Sum, 1_u32).unwrap();
            assert!(near.end.put(remote, LONG, &[0_u8]).is_err());
        }
        near.end.flush(near.peer).unwrap();

        // Only the origin's timer can bring this about, so the origin is not looked at first.
        let expected = [2 * 100_000, 2 * (LONG as u64 + 24), 2 * (8 + 40 + 4)];
        eventually(|| parts(far.entry().activity.our_windows) == expected);
        assert_eq!(parts(near.entry().activity.their_windows), expected);
        assert_eq!(parts(far.entry().activity.their_windows), [0; 3]);
        agree(sides);
        let [by_rdma, mapped] = [[1, 1], [0, 0], [2, 0], [2, 0]][network];
        assert_eq!(far.sum(|it| it.peer_put_bytes), by_rdma * LONG as u64);
        assert_eq!(far.sum(|it| it.peer_get_bytes), by_rdma * 100_000);
        assert_eq!(far.sum(|it| it.mapped_in_bytes), mapped * (LONG as u64 + 24 + 52));
        assert_eq!(far.sum(|it| it.mapped_out_bytes), mapped * 100_000);
        assert_eq!(near.entry().activity.times.window.count, 4 - 2 * mapped);
    }
}

#[test]
fn a_paged_transfer_is_counted_once_at_each_end_before_its_notification_and_timed() {
    const PAGE: usize = 16 << 10;
    const LEN: u64 = 500 * PAGE as u64;
    let (paging, indices) = (Paging::new(PAGE), Vec::from_iter((0..500_u32).map(|it| 2 * it)));
    let pages = Pages::by_index((&paging, &indices), (&paging, &indices)).unwrap();
    for (network, sides @ [near, far]) in networks().iter().enumerate() {
        let [ours, theirs] = [near, far].map(|side| side.end.window(1000 * PAGE).unwrap());
        let key = theirs.key(.., Rights::READ | Rights::WRITE).unwrap();
        let remote = near.end.attach(key.as_bytes()).unwrap();
        let read = || Transfer::read(&ours, &remote, &pages);
        for (transfer, expected) in [
            (read(), [LEN, 0, 0]),
            (Transfer::write(&ours, &remote, &pages), [LEN, LEN, 0]),
            (read(), [2 * LEN, LEN, 0]),
        ] {
            near.end.transfer(transfer.notify(TAG, &[])).unwrap();
            far.end.recv_vec(TAG, 0).unwrap();
            assert_eq!(parts(far.entry().activity.our_windows), expected);
        }
        agree(sides);
        let by_rdma = [1, 0, 1, 1][network];
        assert_eq!(far.sum(|it| it.put_bytes + it.peer_get_bytes), by_rdma * 2 * LEN);
        assert_eq!(far.sum(|it| it.get_bytes + it.peer_put_bytes), by_rdma * LEN);
        // The rest is a key, and lists of pages.
        assert_eq!(far.sum(|it| it.fragment_bytes) / LEN, (1 - by_rdma) * 2);
        assert_eq!(far.sum(|it| it.received_bytes) / LEN, 1 - by_rdma);

        let activity = near.entry().activity;
        assert_eq!(parts(activity.their_windows), [2 * LEN, LEN, 0]);
        assert_eq!((activity.times.paged.count, activity.times.window.count), (3, 0));
        assert_eq!(activity.failed_operations, 0);
    }
}

#[test]
fn a_paged_transfer_that_times_out_is_a_failure_and_has_no_time() {
    let [near, far] = &over(loopback());
    let [ours, theirs] = [near, far].map(|side| side.end.window(64 * LONG).unwrap());
    let remote = near.end.attach(theirs.key(.., Rights::READ).unwrap().as_bytes()).unwrap();
    let pages = Pages::by_range([(0, 0, 64 * LONG)]).unwrap();
    assert!(
        near.end.transfer(Transfer::read(&ours, &remote, &pages).timeout(Duration::ZERO)).is_err()
    );
    let activity = near.entry().activity;
    assert_eq!((activity.failed_operations, activity.times.paged.count), (1, 0));
    assert_eq!(parts(activity.their_windows), [0; 3]);
}

#[test]
fn mapped_puts_alone_start_the_timer_and_a_detach_or_a_goodbye_does_not_wait_for_it() {
    let [near, far] = over(Transport::Sm);
    let window = far.end.window(4096).unwrap();
    let key = window.key(.., Rights::WRITE).unwrap();
    let [first, second] = [(); 2].map(|()| near.end.attach(key.as_bytes()).unwrap());
    let written = || far.end.telemetry().totals.our_windows.written;
    for total in [10, 20] {
        near.end.put(&first, 0, &[0_u8; 10]).unwrap();
        eventually(|| written() == total);
    }
    assert_eq!(near.end.get(&first, 0, &mut [0_u8]), Err(Error::Forbidden(Rights::READ)));

    near.end.put(&first, 0, &[0_u8; 3]).unwrap();
    drop(first);
    near.carry(&far, 0);
    assert_eq!(written(), 23);

    near.end.put(&second, 0, &[0_u8; 4]).unwrap();
    near.end.remove_peer(near.peer).unwrap();
    assert_eq!(written(), 27);
}

#[test]
fn messages_count_on_the_lane_that_took_them_before_during_and_after_an_outage() {
    let fabric = Fabric::new((0..2).map(Model::roce));
    let [near, far] = &pair([&[card(&fabric, 0), loopback()], &[card(&fabric, 1), loopback()]]);
    let received = || Vec::from_iter(far.entry().lanes.iter().map(|it| it.counters.received_bytes));
    let is_back = |side: &Side| {
        let card = side.entry().lanes.remove(0);
        card.state == RailState::Active && card.counters.links == 2
    };
    (0..10).for_each(|_| near.carry(far, 1));
    far.carry(near, 0);

    fabric.replug("fake0", 1);
    assert!(fabric.fail_queue_pair(fabric.queue_pairs("fake0")[0]));
    eventually(|| [near, far].map(|side| side.sum(|it| it.failovers)) == [1; 2]);
    (0..10).for_each(|_| near.carry(far, 100));
    assert_eq!(received(), [10, 1000]);

    fabric.replug("fake0", 0);
    eventually(|| is_back(near) && is_back(far));
    (0..10).for_each(|_| near.carry(far, 1000));
    assert_eq!(received(), [10_010, 1000]);
    assert_eq!([near, far].map(|side| side.sum(|it| it.lost_links)), [1; 2]);
    assert_eq!(near.end.counters().rails[1].fragment_bytes, 1000);
}

#[test]
fn queues_and_failures_are_counted_for_their_peer() {
    let [near, far] = &over(Transport::Sm);
    let sends = [(); 3].map(|()| near.end.start_send((near.peer, TAG), vec![0_u8; LONG]));
    eventually(|| far.entry().activity.queues.unexpected == 3);
    assert_eq!(near.entry().activity.queues.operations, 3);

    (0..3).for_each(|_| assert!(far.end.recv(TAG, &mut [0_u8; 8]).is_err()));
    sends.into_iter().for_each(|send| _ = send.finish().0.unwrap());
    let late = far.end.within(Duration::from_millis(1)).recv(TAG, &mut [0_u8]);
    assert_eq!(late, Err(Error::TimedOut));
    assert_eq!([near, far].map(|side| side.entry().activity.failed_operations), [0, 3]);
    assert_eq!([near, far].map(|side| side.end.telemetry().totals.queues), [Default::default(); 2]);
}

#[test]
fn totals_keep_the_clients_that_have_gone_and_only_the_last_lost_ones_are_listed() {
    let server = open(&[Transport::Sm]);
    for visit in 1..=80 {
        let client = open(&[Transport::Sm]);
        let peer = client.add_peer(&server.address());
        client.send((peer, TAG), &[0_u8; 100]).unwrap();
        server.recv(TAG, &mut [0_u8; 100]).unwrap();
        if visit % 2 == 0 {
            client.cut_off(peer);
        }
        assert_eq!(client.telemetry().lost_peers, 0);
        drop(client);
        next_departure(&server);
        let telemetry = server.telemetry();
        assert_eq!(telemetry.counters.rails[0].received_bytes, 100 * visit);
        assert_eq!((telemetry.lost_peers, telemetry.connected_peers), (visit / 2, 0));
        assert_eq!(telemetry.peers.len() as u64, (visit / 2).min(32));
    }
    check_format(&server.telemetry().prometheus());
}

#[test]
fn a_peer_that_comes_back_has_one_entry_and_a_failed_call_has_none() {
    let [near, far] = over(Transport::Sm);
    near.end.cut_off(near.peer);
    next_departure(&far.end);
    assert!(far.entry().lost.is_some());
    let address = near.end.address();
    far.end.transports_to(far.end.add_peer(&address)).unwrap();
    assert_eq!(Vec::from_iter(far.end.telemetry().peers.into_iter().map(|it| it.lost)), [None]);

    drop(near);
    next_departure(&far.end);
    assert!(far.end.transports_to(far.end.add_peer(&address)).is_err());
    let telemetry = far.end.monitor().telemetry().unwrap();
    assert_eq!(
        (telemetry.lost_peers, telemetry.failed_connections, telemetry.peers.len()),
        (1, 1, 0)
    );
}

/// Checks what Prometheus asks of a page: each metric once, with its lines together, and no series twice.
fn check_format(page: &str) {
    let (mut metrics, mut series, mut metric) = (BTreeSet::new(), BTreeSet::new(), "");
    for line in page.lines() {
        if let Some(rest) = line.strip_prefix("# HELP ") {
            metric = rest.split(' ').next().unwrap();
            assert!(metrics.insert(metric), "{line}");
        } else if !line.starts_with(&format!("# TYPE {metric} ")) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            let is_valid = name.starts_with(metric) && value.parse::<f64>().is_ok();
            assert!(is_valid && series.insert(name), "{line}");
        }
    }
}

#[test]
fn endpoints_of_one_process_share_a_page_whatever_their_rails_and_hosts_are_called() {
    let [near, far] = &over(loopback());
    near.carry(far, LONG);
    far.end.send((far.end.add_peer(&far.end.address()), TAG), "to itself").unwrap();
    far.end.recv_vec(TAG, 100).unwrap();
    let json = serde_json::to_string(&far.end.telemetry()).unwrap();
    let mut snapshots = [near.end.telemetry(), serde_json::from_str::<Telemetry>(&json).unwrap()];
    assert_eq!(snapshots[0].peers[0].endpoint, snapshots[1].endpoint);
    assert_eq!(snapshots[1].peers[1].endpoint, snapshots[1].endpoint);
    snapshots[0].counters.rails[1].name = "tcp:lo".into();
    snapshots[1].peers[0].endpoint.host = "a\"b\\c\nd".into();

    let page = Telemetry::prometheus_of(snapshots.iter().chain(&snapshots));
    check_format(&page);
    let ([near, far], pid) = (snapshots.map(|it| it.endpoint.id), std::process::id());
    let peer = format!(
        r#"endpoint="{far}",peer="0",peer_host="a\"b\\c\nd",peer_process="{pid}",peer_endpoint="{near}""#
    );
    for line in [
        format!(r#"byway_lane_received_bytes_total{{{peer},rail="tcp:lo",by="fragments"}} {LONG}"#),
        format!(r#"byway_peer_transfer_seconds_bucket{{{peer},kind="rendezvous",le="+Inf"}} 1"#),
        format!(r#"byway_rail_sent_bytes_total{{endpoint="{far}",rail="self",by="fragments"}} 9"#),
        "# TYPE byway_rail_sent_bytes_total counter".into(),
        "# TYPE byway_peer_queue_depth gauge".into(),
    ] {
        assert!(page.lines().any(|it| it == line), "{line} is not in\n{page}");
    }
}

/// Runs this test again in a process of its own, as `role`.
fn command(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.env("ROLE", role).env("BYWAY_LOG", "warn").stdout(Stdio::null());
    command
}

/// Calls the server, and says goodbye when its input ends.
fn be_client(server: &str) {
    let client = open(&[Transport::Sm]);
    let server = client.add_peer(&Address::from_bytes(&hex::decode(server).unwrap()).unwrap());
    client.send((server, TAG), "hello").unwrap();
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

/// Has one client leave and another die.
fn be_server() {
    let server = open(&[Transport::Sm]);
    for is_killed in [false, true] {
        let mut client = command(&hex::encode(server.address().to_bytes()));
        let mut client = client.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let peer = server.recv(TAG, &mut [0_u8; 5]).unwrap().source;
        let receive = server.start_recv((peer, TAG), vec![0_u8; 5]);
        if is_killed {
            eprintln!("killing process {} on {}", client.id(), server.telemetry().endpoint.host);
            client.kill().unwrap();
        }
        client.wait().unwrap();
        assert!(receive.finish().0.is_err());
        let entry = server.telemetry().peer(peer).cloned();
        let entry = entry.map(|it| (it.endpoint.process, it.activity.failed_operations));
        assert_eq!(entry, is_killed.then_some((client.id(), 1)));
    }
    assert_eq!(server.telemetry().totals.failed_operations, 2);
}

#[test]
fn a_death_is_a_warning_that_names_the_host_and_the_process_and_a_goodbye_is_none() {
    watchdog::start();
    match std::env::var("ROLE").as_deref() {
        Ok("server") => return be_server(),
        Ok(server) => return be_client(server),
        Err(_) => {}
    }
    let output = command("server").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    let victim = log.lines().find_map(|line| line.strip_prefix("killing ")).unwrap();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("WARN")));
    assert!(
        matches!(warnings[..], [it] if it.contains("lost peer 0") && it.contains(victim)),
        "{log}"
    );
}
