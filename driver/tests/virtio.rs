//! The virtio-net driver against a model of its device, in each ring format.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use byway_driver::testing::traffic::is_signalled;
use byway_driver::testing::{FakeBar, FakeFunction, Lie, Pci, Virtio, VirtioNet, conformance};
use byway_driver::{Armed, Gathered, Options, Port, Result};

/// A port, a hand on its device, and what that has transmitted.
struct Rig {
    port: Virtio<Pci<FakeFunction<VirtioNet>>>,
    device: FakeBar<VirtioNet>,
    wire: Receiver<Vec<u8>>,
}

/// The features to withhold, to get packed rings, and split ones with and without event indices.
const VARIANTS: [u64; 3] = [0, VirtioNet::PACKED, VirtioNet::PACKED | VirtioNet::EVENT_INDEX];

fn open(mut model: VirtioNet, adjust: impl FnOnce(&mut Options)) -> Result<Rig> {
    let ((cable, wire), mut options) = (channel(), Options::default());
    model.wire = Box::new(move |frame| _ = cable.send(frame));
    options.ring_size = 16;
    adjust(&mut options);
    // SAFETY: the model touches only the rings and buffers that the driver gives it.
    let (function, device) = unsafe { FakeFunction::new(model) };
    Ok(Rig { port: Pci::open(function, &options)?, device, wire })
}

fn without(features: u64, adjust: impl FnOnce(&mut Options)) -> Rig {
    let mut model = VirtioNet::new(1);
    model.offered &= !features;
    open(model, adjust).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 7 + len) as u8).collect()
}

impl Rig {
    fn arrive(&self, frame: Vec<u8>) {
        self.device.with(|model, host| model.arrive(host, frame));
    }

    fn receive(&mut self) -> Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        self.port.receive(&mut frames, 64)?;
        let copies = frames.iter().map(|frame| self.port.pool().bytes(frame).to_vec()).collect();
        frames.into_iter().for_each(|frame| self.port.pool().give(frame));
        Ok(copies)
    }

    fn send(&mut self, frame: &[u8]) -> Result<usize> {
        let mut frames = Vec::from_iter(self.port.pool().copy(frame));
        self.port.transmit(&mut frames)
    }

    fn pause(&self) {
        self.device.with(|model, _| model.is_paused = true);
    }

    fn work(&self) {
        self.device.with(|model, host| model.work(host));
    }

    /// Transmits a frame whose payload never changes.
    fn send_gathered(&mut self) {
        static PAYLOAD: [u8; 50] = [7; 50];
        let wrapper = self.port.pool().take(14).unwrap();
        // SAFETY: the payload lasts for ever, and its mapping is this port's.
        let taken = unsafe {
            let payload = self.port.map(&PAYLOAD[..]).unwrap().payload(0, 50).unwrap();
            self.port.transmit_gathered(&mut vec![Gathered { wrapper, header_len: 14, payload }])
        };
        assert_eq!(taken.unwrap(), 1);
    }
}

#[test]
fn two_ports_on_a_cable_conform() {
    for withheld in VARIANTS.into_iter().chain([VirtioNet::MERGING]) {
        let [a, b] = [(); 2].map(|()| without(withheld, |options| options.mtu = Some(1500)));
        for (frames, far) in [(a.wire, b.device.clone()), (b.wire, a.device.clone())] {
            let arrive = move |frame| far.with(|model, host| model.arrive(host, frame));
            std::thread::spawn(move || frames.into_iter().for_each(arrive));
        }
        conformance::check(&mut { a.port }, &mut { b.port });
        // Unplugging the cables ends their threads.
        [a.device, b.device].iter().for_each(|it| it.with(|model, _| model.wire = Box::new(drop)));
    }
}

#[test]
fn bursts_pass_the_wrap_of_the_indices_with_one_doorbell_each_and_none_to_receive() {
    for withheld in VARIANTS {
        let (mut rig, mut frames) = (without(withheld, |_| {}), Vec::new());
        let bursts = 70_000 / 7;
        for burst in 0..bursts {
            let sent: Vec<_> = (0..7).map(|index| pattern(60 + (burst + index) % 50)).collect();
            sent.iter().for_each(|frame| rig.arrive(frame.clone()));
            assert_eq!(rig.port.receive(&mut frames, 32).unwrap(), 7);
            assert_eq!(rig.port.transmit(&mut frames).unwrap(), 7);
            assert_eq!(Vec::from_iter(rig.wire.try_iter()), sent);
        }
        let counters = rig.port.counters();
        assert_eq!((counters.transmit_doorbells, counters.receive_doorbells), (bursts as u64, 1));
    }
}

#[test]
fn merged_buffers_are_joined_and_a_frame_past_the_mtu_is_dropped() {
    for withheld in VARIANTS {
        let mut rig = without(withheld, |options| options.receive_piece = Some(1024));
        for len in [60, 1012, 1013, 2036, 2037, 9014, 9015, 15_000, 13, 61] {
            rig.arrive(pattern(len));
            let expected = Vec::from_iter((14..=9014).contains(&len).then(|| pattern(len)));
            assert_eq!(rig.receive().unwrap(), expected, "{len} bytes");
        }
        assert_eq!((rig.port.counters().dropped, rig.port.pool().available()), (3, 16 + 128));
    }
}

#[test]
fn a_payload_is_read_in_place_and_released_only_with_all_before_it() {
    for withheld in VARIANTS {
        let (mut rig, mut payload) = (without(withheld, |_| {}), vec![0_u8; 100]);
        rig.device.with(|model, _| (model.is_paused, model.is_reordering) = (true, true));
        let memory = &raw mut payload[..];
        // SAFETY: the payload outlives the mapping.
        let mapping = unsafe { rig.port.map(memory) }.unwrap();
        for round in 0..20 {
            let gather = |(len, trailer): (usize, usize)| Gathered {
                wrapper: rig.port.pool().copy(&vec![9; 14 + trailer]).unwrap(),
                header_len: 14,
                payload: mapping.payload(0, len).unwrap(),
            };
            let shapes = [(100, 4), (0, 4), (50, 0), (0, 0)];
            let mut frames = shapes.map(gather).into();
            // SAFETY: the mapping is this port's, and lasts until all is released.
            let taken = unsafe { rig.port.transmit_gathered(&mut frames) };
            assert_eq!(taken.unwrap(), 4);
            assert_eq!(
                (rig.port.released().unwrap(), rig.port.arm().unwrap()),
                (4 * round, Armed::Quiet)
            );
            // SAFETY: the paused device does not read the payload meanwhile.
            unsafe { memory.cast::<u8>().write_bytes(round as u8, 100) };
            rig.device.with(|model, host| model.work(host));
            let frame =
                |(len, trailer)| [vec![9; 14], vec![round as u8; len], vec![9; trailer]].concat();
            assert_eq!(Vec::from_iter(rig.wire.try_iter()), shapes.map(frame));
            assert_eq!(rig.port.released().unwrap(), 4 * (round + 1));
        }
        rig.port.unmap(mapping).unwrap();
    }
}

#[test]
fn forwarding_allocates_nothing() {
    for withheld in VARIANTS {
        let (mut rig, mut frames) = (without(withheld, |_| {}), Vec::with_capacity(7));
        rig.pause();
        for _ in 0..100 {
            rig.device.with(|model, _| model.inbox.extend(vec![pattern(60); 7]));
            rig.work();
            let heap = allocation_counter::measure(|| {
                assert_eq!(rig.port.receive(&mut frames, 32).unwrap(), 7);
                assert_eq!(rig.port.transmit(&mut frames).unwrap(), 7);
            });
            assert_eq!(heap.count_total, 0);
        }
    }
}

#[test]
fn a_release_that_the_program_has_not_heard_of_keeps_it_awake() {
    for withheld in VARIANTS {
        let mut rig = without(withheld, |_| {});
        rig.send_gathered();
        rig.send(&pattern(60)).unwrap();
        assert_eq!([(); 2].map(|()| rig.port.arm().unwrap()), [Armed::Busy, Armed::Quiet]);
    }
}

#[test]
fn a_port_stays_armed_until_it_receives() {
    for withheld in VARIANTS {
        let mut rig = without(withheld, |_| {});
        rig.pause();
        rig.send_gathered();
        assert_eq!((rig.port.arm().unwrap(), rig.port.released().unwrap()), (Armed::Quiet, 0));
        rig.work();
        assert!(is_signalled(&rig.port, Duration::ZERO));
    }
}

#[test]
fn an_empty_burst_does_not_forget_one_that_was_cut_short() {
    for withheld in VARIANTS {
        let mut rig = without(withheld, |_| {});
        rig.pause();
        while rig.send(&pattern(60)).unwrap() == 1 {}
        rig.port.transmit(&mut Vec::new()).unwrap();
        assert_eq!(rig.port.arm().unwrap(), Armed::Quiet);
        rig.work();
        assert!(is_signalled(&rig.port, Duration::ZERO));
    }
}

#[test]
fn the_devices_mtu_is_accepted_only_with_buffers_for_it() {
    let merging = VirtioNet::MERGING;
    for (withheld, mtu, is_accepted) in
        [(0, 1500, true), (merging, 9000, true), (merging, 1500, false)]
    {
        let rig = without(withheld, |options| options.mtu = Some(mtu));
        assert_eq!(rig.device.with(|model, _| model.agreed & VirtioNet::MTU != 0), is_accepted);
    }
}

#[test]
#[should_panic = "belongs to another port"]
fn another_ports_frame_never_reaches_the_device() {
    let [mut own, mut other] = [(); 2].map(|()| without(0, |_| {}));
    _ = own.port.transmit(&mut Vec::from_iter(other.port.pool().take(60)));
}

#[test]
fn a_bad_index_or_length_from_the_device_is_an_error() {
    let lies: [(Lie, &str); 4] = [
        (|_, len| (16, len), "a buffer beyond its ring"),
        (|_, len| (u32::MAX, len), "a buffer beyond its ring"),
        (|id, _| (id, 9027), "more bytes than a buffer holds"),
        (|id, _| (id, 11), "a frame with no header"),
    ];
    for withheld in VARIANTS {
        for (lie, what) in lies {
            let mut rig = without(withheld, |_| {});
            rig.device.with(|model, _| model.lie = Some(lie));
            rig.arrive(pattern(60));
            assert_eq!(
                rig.receive().unwrap_err().to_string(),
                format!("fake is faulty: it reported {what}")
            );
        }
        let mut rig = without(withheld, |_| {});
        rig.device.with(|model, _| model.lie = Some(|id, len| (id + 1, len)));
        rig.send(&pattern(60)).unwrap();
        assert!(rig.send(&pattern(60)).unwrap_err().to_string().contains("it was not given"));
    }
    let mut rig = without(VirtioNet::PACKED, |_| {});
    rig.device.with(|model, host| model.claim(host, 17));
    assert!(rig.receive().unwrap_err().to_string().contains("more buffers used than it was given"));
}

#[test]
fn a_device_that_cannot_be_driven_is_refused_with_the_cause() {
    type Defect = fn(&mut VirtioNet);
    let defects: [(Defect, &str); 7] = [
        (|it| it.offered &= !VirtioNet::IOMMU, "iommu_platform=on"),
        (|it| it.space[0x34] = 0, "a legacy device"),
        (|it| it.space[0x81] = 0x40, "goes round in a circle"),
        (|it| it.space[0x49] = 0x10, "a structure outside its registers"),
        (|it| it.space[0x8c] = 4, "a structure that is too short"),
        (|it| it.space[0x70] = 8, "a doorbell outside its registers"),
        (|it| it.config[11] = 5, "its MTU is 1320"),
    ];
    for (defect, cause) in defects {
        let mut model = VirtioNet::new(1);
        defect(&mut model);
        let error = open(model, |options| options.mtu = Some(1500)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_port_describes_its_device_and_resets_it_when_dropped() {
    let Rig { mut port, device, .. } = without(0, |_| {});
    assert_eq!((port.mac().to_string().as_str(), port.mtu()), ("02:00:00:00:00:01", 9000));
    assert!(port.is_link_up().unwrap());
    device.with(|model, _| model.config[6] = 0);
    assert!(!port.is_link_up().unwrap());
    device.with(|model, _| model.status |= 0x40);
    assert!(port.arm().unwrap_err().to_string().contains("only a reset recovers"));
    drop(port);
    assert_eq!(device.with(|model, host| (model.status, host.mappings())), (0, 0));
}
