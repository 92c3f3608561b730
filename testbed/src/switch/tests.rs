use super::*;

const BROADCAST: Mac = Mac([0xff; 6]);
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];

fn mac(port: u8) -> Mac {
    Mac([2, 0, 0, 0, 0, port])
}

fn three_ports(probability: f64, seed: u64) -> [UnixStream; 3] {
    let port = |index| {
        let loss = Loss { probability, random: fastrand::Rng::with_seed(seed) };
        Port { mac: mac(index), loss, tap: None }
    };
    let ends = start((0..3).map(port).collect()).unwrap();
    for end in &ends {
        end.set_read_timeout(Some(4 * PATIENCE)).unwrap();
        end.set_write_timeout(Some(4 * PATIENCE)).unwrap();
    }
    ends.try_into().unwrap()
}

fn send(mut end: &UnixStream, to: Mac, ethertype: [u8; 2], number: u32) {
    let bytes = [&to.0[..], &[0; 6], &ethertype, &number.to_be_bytes(), &[0; 1000]].concat();
    Frame(bytes.into()).write(&mut end).unwrap();
}

fn receive(mut end: &UnixStream) -> u32 {
    u32::from_be_bytes(Frame::read(&mut end).unwrap().0[14..18].try_into().unwrap())
}

/// Which of 10,000 numbered frames cross a lossy switch.
fn survivors(probability: f64, seed: u64) -> Vec<u32> {
    const END: u32 = 10_000;
    let [a, b, _c] = three_ports(probability, seed);
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..END).for_each(|number| send(&a, mac(1), IPV4, number));
            send(&a, mac(1), ARP, END);
        });
        std::iter::repeat_with(|| receive(&b)).take_while(|&number| number != END).collect()
    })
}

#[test]
fn unicast_reaches_its_owner_and_broadcast_all_but_the_sender() {
    let [a, b, c] = three_ports(0.0, 0);
    send(&a, mac(2), IPV4, 1);
    send(&a, BROADCAST, IPV4, 2);
    assert_eq!([receive(&c), receive(&c), receive(&b)], [1, 2, 2]);
    send(&b, mac(0), IPV4, 3);
    assert_eq!(receive(&a), 3);
}

#[test]
fn a_ring_of_floods_with_late_readers_loses_nothing() {
    const FRAMES: u32 = 10 * QUEUE_FRAMES as u32;
    let ends = three_ports(0.0, 0);
    thread::scope(|scope| {
        for (end, next) in ends.iter().zip([1, 2, 0]) {
            scope.spawn(move || (0..FRAMES).for_each(|number| send(end, mac(next), IPV4, number)));
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(300));
                (0..FRAMES).for_each(|number| assert_eq!(receive(end), number));
            });
        }
    });
}

#[test]
fn a_deaf_port_does_not_freeze_the_others() {
    let [a, b, _deaf] = three_ports(0.0, 0);
    (0..3 * QUEUE_FRAMES as u32).for_each(|number| send(&a, mac(2), IPV4, number));
    send(&a, mac(1), IPV4, 7);
    assert_eq!(receive(&b), 7);
}

#[test]
fn loss_has_the_rate_asked_for_and_follows_the_seed() {
    let first = survivors(0.1, 1);
    assert!((8_850..9_150).contains(&first.len()), "{} frames survived", first.len());
    assert_eq!(first, survivors(0.1, 1));
    assert_ne!(first, survivors(0.1, 2));
}

#[test]
fn total_loss_spares_only_arp_and_neighbour_discovery() {
    assert_eq!(survivors(1.0, 0), []);
    for tag in [&[][..], &[0x81, 0, 0, 100]] {
        let is_spared = |next_header, kind| {
            let ipv6 = [&[0x86, 0xdd], &[0; 6][..], &[next_header], &[0; 33], &[kind]].concat();
            Frame([&[0; 12], tag, &ipv6].concat().into()).resolves_an_address()
        };
        let spared = [(58, 135), (58, 136), (58, 128), (17, 135)].map(|(a, b)| is_spared(a, b));
        assert_eq!(spared, [true, true, false, false]);
    }
}
