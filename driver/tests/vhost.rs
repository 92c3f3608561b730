//! The vhost-user port against a model of its back end, which dies, stalls and misbehaves.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use byway_driver::testing::traffic::{
    eventually, expect, is_signalled, numbered, pooled, send, sleep,
};
use byway_driver::testing::{BackEnd, VirtioNet, conformance};
use byway_driver::{Armed, Mac, Options, Port, RingFormat, open};
use rustix::fs::{OFlags, fcntl_setfl};
use tempfile::TempDir;

/// The features to withhold, to get packed rings, and split ones with and without event indices.
const VARIANTS: [u64; 3] = [0, VirtioNet::PACKED, VirtioNet::PACKED | VirtioNet::EVENT_INDEX];
const RING: usize = 16;

/// A socket's path, in a folder of its own.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("Switch@0")
    }

    fn name(&self, kind: &str) -> String {
        format!("{kind}/{}", self.path().display())
    }

    fn listen(&self) -> UnixListener {
        _ = std::fs::remove_file(self.path());
        UnixListener::bind(self.path()).unwrap()
    }

    /// Listens for one call, and leaves a stale socket.
    fn accept(&self) -> UnixStream {
        self.listen().accept().unwrap().0
    }

    fn call(&self) -> UnixStream {
        let mut stream = None;
        eventually("the port listened", || {
            stream = UnixStream::connect(self.path()).ok();
            stream.is_some()
        });
        stream.unwrap()
    }

    fn refusal(&self, kind: &str) -> String {
        refusal(&self.name(kind), &options())
    }
}

fn options() -> Options {
    let mut options = Options::default();
    options.ring_size = RING as u16;
    options
}

fn refusal(name: &str, options: &Options) -> String {
    open(name, options).err().expect("the port opened").to_string()
}

/// A back end, and what it has transmitted.
struct Switch {
    back_end: BackEnd,
    wire: Receiver<Vec<u8>>,
}

impl Switch {
    fn on(stream: UnixStream, withheld: u64) -> Option<Self> {
        let ((cable, wire), mut model) = (channel(), VirtioNet::new(1));
        (model.offered, model.wire) =
            (model.offered & !withheld, Box::new(move |it| _ = cable.send(it)));
        // SAFETY: the model touches only the rings and buffers that the driver gives it.
        Some(Self { back_end: unsafe { BackEnd::serve(stream, model) }?, wire })
    }

    fn arrive(&self, frame: &[u8]) {
        self.back_end.model.with(|model, host| model.arrive(host, frame.into()));
    }

    fn pause(&self) {
        self.back_end.model.with(|model, _| model.is_paused = true);
    }

    /// Passes more than a ring's worth of frames each way.
    fn exchange(&self, port: &mut dyn Port) {
        eventually("the link came up", || port.is_link_up().unwrap());
        for frame in frames(3 * RING).chunks(1) {
            self.arrive(&frame[0]);
            expect(port, frame);
            send(port, frame);
            assert_eq!(self.wire.recv_timeout(Duration::from_secs(20)).unwrap(), frame[0]);
        }
    }
}

fn frames(count: usize) -> Vec<Vec<u8>> {
    (0..count)
        .map(|number| numbered(Mac([2; 6]), Mac([4; 6]), number as u64, 60 + number))
        .collect()
}

fn connected(place: &Place, withheld: u64, options: &Options) -> (Box<dyn Port>, Switch) {
    let listener = place.listen();
    let switch = thread::spawn(move || Switch::on(listener.accept().unwrap().0, withheld));
    (open(&place.name("vhost"), options).unwrap(), switch.join().unwrap().unwrap())
}

#[test]
fn two_ports_on_a_switch_conform() {
    for withheld in VARIANTS {
        let places = [Place::new(), Place::new()];
        let [(mut a, near), (mut b, far)] =
            places.each_ref().map(|place| connected(place, withheld, &options()));
        BackEnd::join([&near.back_end, &far.back_end]);
        conformance::check(&mut *a, &mut *b);
    }
}

#[test]
fn a_port_outlives_back_ends_of_each_format_and_loses_no_buffer() {
    let place = Place::new();
    let (mut port, mut switch) = connected(&place, 0, &options());
    let free = port.pool().available();
    for (round, withheld) in (1..).zip(VARIANTS.into_iter().cycle().skip(1).take(4)) {
        switch.exchange(&mut *port);
        switch.pause();
        let mut burst = pooled(&mut *port, &frames(RING + 1));
        eventually("the ring filled", || port.transmit(&mut burst).is_ok() && burst.len() == 1);
        drop(switch);
        eventually("the link went down", || !port.is_link_up().unwrap());
        assert_eq!((port.transmit(&mut burst).unwrap(), port.arm().unwrap()), (0, Armed::Quiet));

        switch = Switch::on(place.accept(), withheld).unwrap();
        sleep(&*port);
        assert_eq!(port.arm().unwrap(), Armed::Busy, "there is room again");
        assert!(port.is_link_up().unwrap());
        port.pool().give(burst.remove(0));
        assert_eq!(port.pool().available(), free);
        let counters = port.counters();
        assert_eq!(
            [counters.received, counters.transmitted],
            [3, 4].map(|it| it * round * RING as u64)
        );
    }
}

#[test]
fn a_sleeper_gets_the_first_frame_from_a_new_back_end() {
    for withheld in VARIANTS {
        let place = Place::new();
        let (mut port, switch) = connected(&place, withheld, &options());
        drop(switch);
        assert_eq!(port.arm().unwrap(), Armed::Quiet);
        let switch = Switch::on(place.accept(), withheld).unwrap();
        sleep(&*port);
        assert_eq!(port.arm().unwrap(), Armed::Quiet);
        assert!(!is_signalled(&*port, Duration::ZERO));
        switch.arrive(&frames(1)[0]);
        sleep(&*port);
        expect(&mut *port, &frames(1));
    }
}

#[test]
fn half_a_merged_frame_is_dropped_with_its_back_end() {
    let (place, mut options) = (Place::new(), options());
    options.receive_piece = Some(1024);
    let (mut port, switch) = connected(&place, 0, &options);
    let free = port.pool().available();
    switch.arrive(&frames(1)[0]);
    // The first buffer has the frame, and now says that another follows.
    let mut pool = vec![0; switch.back_end.files[0].metadata().unwrap().len() as usize];
    switch.back_end.files[0].read_exact_at(&mut pool, 0).unwrap();
    let count = pool.iter().position(|&byte| byte != 0).unwrap();
    switch.back_end.files[0].write_all_at(&[2], count as u64).unwrap();
    assert_eq!(port.receive(&mut Vec::new(), 1).unwrap(), 0);
    drop(switch);
    let _switch = Switch::on(place.accept(), 0).unwrap();
    eventually("the frame was dropped", || {
        port.is_link_up().unwrap() && port.counters().dropped == 1
    });
    assert_eq!(port.pool().available(), free);
}

#[test]
fn a_server_replaces_a_stale_socket_takes_each_caller_and_cleans_up() {
    let place = Place::new();
    drop(place.listen());
    let (mut port, switch) = thread::scope(|scope| {
        let switch = scope.spawn(|| Switch::on(place.call(), 0).unwrap());
        (open(&place.name("vhost-server"), &options()).unwrap(), switch.join().unwrap())
    });
    switch.exchange(&mut *port);
    drop(switch);
    eventually("the link went down", || !port.is_link_up().unwrap());
    Switch::on(place.call(), VirtioNet::PACKED).unwrap().exchange(&mut *port);
    drop(port);
    assert!(!place.path().exists());
}

#[test]
fn a_back_end_that_stalls_or_babbles_in_its_handshake_is_passed_over() {
    let place = Place::new();
    let (mut port, switch) = connected(&place, 0, &options());
    drop(switch);
    place.accept().write_all(&[0xff; 40]).unwrap();
    let mut stalled = place.accept();
    stalled.write_all(&[1, 0, 0]).unwrap();
    assert!(!port.is_link_up().unwrap());
    assert_eq!(port.arm().unwrap(), Armed::Quiet);
    Switch::on(place.accept(), 0).unwrap().exchange(&mut *port);

    // Nor does one hold up the port's end.
    let (_stalled, start) = (place.accept(), Instant::now());
    drop(port);
    assert!(start.elapsed() < Duration::from_secs(2));
}

#[test]
fn a_back_end_has_only_the_rings_and_buffers_and_cannot_shrink_them() {
    let place = Place::new();
    let (mut port, switch) = connected(&place, 0, &options());
    let memory = &switch.back_end.files[..switch.back_end.files.len() - 4];
    let lens = Vec::from_iter(memory.iter().map(|file| file.metadata().unwrap().len() as usize));
    let (buffers, page) = (port.pool().available() + RING, rustix::param::page_size());
    assert_eq!(lens, [(buffers * 1600).next_multiple_of(page), page, page]);
    assert!(memory.iter().all(|file| file.set_len(0).is_err()));
    switch.exchange(&mut *port);
}

#[test]
fn a_back_end_cannot_make_a_notification_block() {
    let place = Place::new();
    let (mut port, switch) = connected(&place, 0, &options());
    let copy = |file: &File| file.try_clone().unwrap();
    let kept = Vec::from_iter(switch.back_end.files[3..].iter().map(copy));
    drop(switch);
    kept.iter().for_each(|file| fcntl_setfl(file, OFlags::empty()).unwrap());
    assert_eq!(port.arm().unwrap(), Armed::Quiet);

    // This one's model takes frames by polling, and nobody reads the doorbell that it asks for.
    let mut switch = Switch::on(place.accept(), 0).unwrap();
    eventually("the link came up", || port.is_link_up().unwrap());
    switch.back_end.ignore_kicks();
    switch.back_end.files.iter().for_each(|file| fcntl_setfl(file, OFlags::empty()).unwrap());
    for _ in 0..5000 {
        send(&mut *port, &frames(1));
        switch.back_end.model.with(|model, host| model.work(host));
    }
    assert_eq!((port.counters().transmit_doorbells, switch.wire.try_iter().count()), (5000, 5000));
}

#[test]
fn a_bad_index_from_a_back_end_is_an_error() {
    let place = Place::new();
    let (mut port, switch) = connected(&place, 0, &options());
    switch.back_end.model.with(|model, _| model.lie = Some(|_, len| (RING as u32, len)));
    switch.arrive(&frames(1)[0]);
    let error = port.receive(&mut Vec::new(), 1).unwrap_err().to_string();
    assert!(error.contains("a buffer beyond its ring"), "{error}");
}

#[test]
fn an_address_belongs_to_its_socket_and_a_socket_to_one_port() {
    let places = [Place::new(), Place::new()];
    let [(first, _a), (other, _b)] = places.each_ref().map(|it| connected(it, 0, &options()));
    let mac = first.mac();
    assert!(mac != other.mac() && mac.0[0] & 3 == 2, "{mac}");
    assert_eq!((first.name(), first.mtu()), (&*places[0].name("vhost"), 1500));
    let roundabout = format!(" VHOST/{}/./Switch@0\n", places[0].0.path().display());
    assert!(refusal(&roundabout, &options()).contains("another port has this socket"));
    drop(first);
    assert_eq!(connected(&places[0], 0, &options()).0.mac(), mac);
}

#[test]
fn a_socket_that_cannot_be_used_is_refused_with_the_cause() {
    let has = |error: String, cause: &str| assert!(error.contains(cause), "{error}");
    let place = Place::new();
    has(refusal("vhost/", &options()), "needs a socket");
    has(refusal("vhost/absent/switch", &options()), "an absolute one is written vhost//run");
    has(refusal(&(place.name("vhost") + &"x".repeat(108)), &options()), "longer than 107 bytes");
    has(place.refusal("vhost"), "no switch listens");
    std::fs::write(place.path(), "kept").unwrap();
    has(place.refusal("vhost-server"), "cannot listen");
    assert_eq!(std::fs::read(place.path()).unwrap(), b"kept");

    let listener = place.listen();
    thread::scope(|scope| {
        scope.spawn(|| {
            assert!(Switch::on(listener.accept().unwrap().0, VirtioNet::PACKED).is_none());
            drop(listener.accept());
        });
        let mut packed = options();
        packed.ring_format = Some(RingFormat::Packed);
        has(refusal(&place.name("vhost"), &packed), "no packed rings");
        has(place.refusal("vhost"), "broke off the handshake");
    });
    has(place.refusal("vhost-server"), "if the switch listens there, use vhost/");
    thread::scope(|scope| {
        scope.spawn(|| has(Place::new().refusal("vhost-server"), "no switch has connected"));
        has(place.refusal("vhost"), "does not answer");
    });
}
