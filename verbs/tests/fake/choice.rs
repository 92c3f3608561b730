//! Choosing a device, port, GID and partition, and saying why none will do.

use std::net::IpAddr;

use byway_verbs::GidKind::{RoceV1, RoceV2};
use byway_verbs::fake::{Fabric, Model};
use byway_verbs::*;

use crate::suite::rig::*;

fn defaults() -> PortOptions {
    PortOptions::default()
}

fn with(change: impl FnOnce(&mut PortOptions)) -> PortOptions {
    let mut options = defaults();
    change(&mut options);
    options
}

fn chosen_gid(table: &[(u8, GidKind, &str)]) -> Result<u8> {
    let mut model = Model::roce(0);
    let template = model.info.ports[0].gids[0].clone();
    let entry = |&(index, kind, ip): &(u8, GidKind, &str)| {
        let mut entry = template.clone();
        (entry.index, entry.gid, entry.kind) = (index, ip.parse::<IpAddr>().unwrap().into(), kind);
        entry.interface = None;
        entry
    };
    model.info.ports[0].gids = table.iter().map(entry).collect();
    Ok(Device::open(&Fabric::new([model]), None, &defaults())?.port().gid.index)
}

fn with_ports(n: u8, states: &[PortState]) -> Model {
    let mut model = Model::infiniband(n);
    let port = model.info.ports[0].clone();
    let ports = (1..).zip(states).map(|(number, &state)| {
        let mut port = port.clone();
        (port.number, port.state) = (number, state);
        port
    });
    model.info.ports = ports.collect();
    model
}

#[test]
fn link_local_and_rocev1_entries_that_come_first_are_passed_over() {
    let table = [
        (0, RoceV1, "fe80::1"),
        (1, RoceV2, "fe80::1"),
        (2, RoceV2, "169.254.0.1"),
        (3, RoceV2, "2001:db8::1"),
        (4, RoceV1, "192.0.2.1"),
        (5, RoceV2, "192.0.2.1"),
    ];
    assert_eq!(chosen_gid(&table).unwrap(), 5);
}

#[test]
fn a_sparse_table_is_read_by_index() {
    let table = [(1, RoceV2, "fe80::1"), (2, RoceV2, "::"), (200, RoceV2, "192.0.2.1")];
    assert_eq!(chosen_gid(&table).unwrap(), 200);
}

#[test]
fn an_ipv6_only_table_gives_its_global_address() {
    let table = [(0, RoceV2, "fe80::1"), (1, RoceV1, "2001:db8::1"), (2, RoceV2, "2001:db8::1")];
    assert_eq!(chosen_gid(&table).unwrap(), 2);
}

#[test]
fn link_local_and_rocev1_serve_when_there_is_nothing_else() {
    assert_eq!(chosen_gid(&[(0, RoceV1, "fe80::1"), (1, RoceV2, "fe80::1")]).unwrap(), 1);
    assert_eq!(chosen_gid(&[(0, RoceV1, "fe80::1"), (1, RoceV1, "192.0.2.1")]).unwrap(), 1);
}

#[test]
fn an_empty_gid_table_asks_for_an_ip_address() {
    assert_says(chosen_gid(&[]), &["fake0", "no GID", "IP address"]);
}

fn within(subnets: &str) -> PortOptions {
    with(|it| it.subnets = Some(subnets.parse().unwrap()))
}

#[test]
fn subnets_choose_the_gid_the_port_and_the_device() {
    let mut info = Model::roce(1).info;
    assert_eq!(info.settings(&within("fe80::/10")).unwrap().gid.index, 1);
    assert_eq!(info.settings(&within("::/0, 192.0.2.0/24")).unwrap().gid.index, 3);
    assert_says(info.settings(&within("10.0.0.0/8")), &["fake1", "10.0.0.0/8", "192.0.2.1"]);
    let mut outside = within("192.0.2.0/24");
    outside.gid_index = Some(1);
    assert_says(info.settings(&outside), &["GID index; choose from: 2 (RoCEv1"]);

    info.ports.push(Model::roce(2).info.ports.remove(0));
    info.ports[1].number = 2;
    assert_eq!(info.settings(&within("192.0.2.2/32")).unwrap().number, 2);

    let fabric = Fabric::new([Model::roce(0), Model::roce(1), Model::infiniband(2)]);
    let chosen = |subnets| Device::open(&fabric, None, &within(subnets)).unwrap();
    assert_eq!([chosen("192.0.2.1/32").name(), chosen("10.0.0.0/8").name()], ["fake1", "fake2"]);
}

#[test]
fn a_bad_subnet_is_named_with_its_fault() {
    let cases = [
        ("10.0.0.0/8,eth0", ["`eth0`", "IP address"]),
        ("10.1/16", ["`10.1/16`", "IP address"]),
        ("10.1.0.0", ["`10.1.0.0`", "prefix length"]),
        ("10.1.0.0/255.255.0.0", ["`10.1.0.0/255.255.0.0`", "prefix length"]),
        ("10.1.0.0/33", ["`10.1.0.0/33`", "longer"]),
        (" , ", ["` , `", "no range"]),
        (&"::/0,".repeat(33), ["`::/0`", "32 other"]),
    ];
    for (text, words) in cases {
        assert_says(text.parse::<Subnets>(), &words);
    }
}

#[test]
fn the_hosts_traffic_class_serves_rocev2_unless_the_user_sets_one() {
    let mut info = Model::roce(0).info;
    let class = |info: &DeviceInfo, options| info.settings(&options).unwrap().traffic_class;
    assert_eq!(class(&info, defaults()), 0);
    info.ports[0].traffic_class = Some(106);
    assert_eq!(class(&info, defaults()), 106);
    assert_eq!(class(&info, with(|it| it.traffic_class = Some(0))), 0);
    assert_eq!(class(&info, with(|it| it.gid_index = Some(2))), 0);
}

#[test]
fn the_first_active_port_of_the_first_usable_device_is_taken() {
    use PortState::{Active, Down};
    let fabric = Fabric::new([with_ports(0, &[Down]), with_ports(1, &[Down, Active, Active])]);
    let device = Device::open(&fabric, None, &defaults()).unwrap();
    assert_eq!((device.name(), device.port().number), ("fake1", 2));
}

#[test]
fn an_inactive_port_is_described_and_has_a_remedy() {
    let fabric = Fabric::new([with_ports(0, &[PortState::Down, PortState::Initialising])]);
    let info = Device::describe(&fabric, "fake0").unwrap();
    assert_says(info.settings(&defaults()), &["fake0", "port 2", "subnet manager"]);
    let mut first = PortOptions::default();
    first.port = Some(1);
    assert_says(Device::open(&fabric, None, &first), &["fake0", "port 1 is down", "cable"]);
}

#[test]
fn a_missing_device_is_answered_with_those_present() {
    assert_says(
        Device::open(&Fabric::new([]), None, &defaults()),
        &["no RDMA device", "rdma link add"],
    );
    let fabric = Fabric::new([0, 1].map(Model::roce));
    assert_says(Device::open(&fabric, Some("mlx5_0"), &defaults()), &["mlx5_0", "fake0, fake1"]);
}

#[test]
fn a_partition_is_found_by_value_and_full_membership_preferred() {
    let mut info = Model::infiniband(0).info;
    info.ports[0].partitions = [0x7fff, 0x8000, 0x0005, 0x8003, 0x8005].map(PartitionKey).into();
    let settings = |partition_key| info.settings(&with(|it| it.partition_key = partition_key));
    let index = |key| settings(key).unwrap().partition_index;
    assert_eq!([None, Some(0x0005), Some(0xffff)].map(index), [3, 4, 0]);
    assert_says(settings(Some(0x1_0005)), &["0x10005", "0x7fff, 0x0005, 0x8003, 0x8005"]);
}

#[test]
fn every_override_is_put_in_force() {
    let mut options = PortOptions::default();
    options.port = Some(1);
    options.gid_index = Some(0);
    options.partition_key = Some(0xffff);
    options.service_level = Some(3);
    options.traffic_class = Some(104);
    options.mtu = Some(1024);
    options.retry_exponent = Some(14);
    let port = Model::roce(0).info.settings(&options).unwrap();
    assert_eq!((port.gid.kind, port.service_level, port.traffic_class), (RoceV1, 3, 104));
    assert_eq!((port.mtu.bytes(), port.retry_interval().as_millis()), (1024, 67));
}

#[test]
fn a_bad_override_lists_the_valid_choices() {
    let mut info = Model::roce(0).info;
    info.ports[0].mtu = Mtu::new(1024).unwrap();
    let cases = [
        (with(|it| it.port = Some(257)), "port; choose from: 1"),
        (with(|it| it.gid_index = Some(9)), "3 (RoCEv2 192.0.2.0 on eth0)"),
        (with(|it| it.service_level = Some(16)), "0 to 15"),
        (with(|it| it.traffic_class = Some(256)), "0 to 255"),
        (with(|it| it.mtu = Some(2048)), "256, 512, 1024"),
        (with(|it| it.mtu = Some(1000)), "256, 512, 1024"),
        (with(|it| it.retry_exponent = Some(0)), "1 to 31"),
    ];
    for (options, choices) in cases {
        assert_says(info.settings(&options), &["fake0", choices]);
    }
}

#[test]
fn the_inline_limit_is_found_exactly() {
    for (limit, found) in [(0, 0), (1, 1), (188, 188), (1024, 1024), (5000, 1024)] {
        let mut model = Model::roce(0);
        model.info.limits.inline = limit;
        assert_eq!(Device::describe(&Fabric::new([model]), "fake0").unwrap().limits.inline, found);
    }
}

#[test]
fn a_low_memlock_limit_is_named_wherever_it_is_hit() {
    let open = |limit| {
        Device::open(
            &Fabric::new([Model { memlock: Some(limit), ..Model::roce(0) }]),
            None,
            &defaults(),
        )
    };
    assert_says(open(4096), &["fake0", "4 KiB", "ulimit -l"]);

    let device = open(64 << 10).unwrap();
    let domain = ProtectionDomain::new(&device).unwrap();
    let cq = CompletionQueue::new(&device, 1).unwrap();
    let large = ReceiveCapacity { depth: 4096, entries: 1 };
    let config = QueuePairConfig::new(
        &cq,
        SendCapacity { depth: 1, entries: 1, inline: 64 },
        Receives::Own(large),
    );
    let remedy = ["fake0", "64 KiB", "ulimit -l"];
    assert_says(MemoryRegion::new(&domain, 64 << 10, Access::all()), &remedy);
    assert_says(CompletionQueue::new(&device, 4096), &remedy);
    assert_says(SharedReceiveQueue::new(&domain, large), &remedy);
    assert_says(QueuePair::new(&domain, &config), &remedy);
    for _ in 0..3 {
        MemoryRegion::new(&domain, 60 << 10, Access::all()).unwrap();
    }
}
