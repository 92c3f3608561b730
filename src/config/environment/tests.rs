//! Variables go in as people type them, and come out as fields or as a message.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::{Listen, LogLevel, PortOptions, Transport};

/// Every variable but the secret's, each with a value that is not its default, as it is shown.
const EXAMPLE: [(&str, &str); 20] = [
    ("BYWAY_BTL", "sm,verbs:mlx5_0"),
    ("BYWAY_LISTEN", "[::1]:7000"),
    ("BYWAY_PORTS", "40000-40099"),
    ("BYWAY_CREDIT", "96 KiB"),
    ("BYWAY_DEPARTED_LIMIT", "3 MiB"),
    ("BYWAY_CONNECT_TIMEOUT", "1s"),
    ("BYWAY_CLOSE_TIMEOUT", "2s"),
    ("BYWAY_SILENCE_TIMEOUT", "4s"),
    ("BYWAY_JOIN_TIMEOUT", "3s"),
    ("BYWAY_SM_SLOTS", "64"),
    ("BYWAY_VERBS_PORT", "2"),
    ("BYWAY_VERBS_GID_INDEX", "3"),
    ("BYWAY_VERBS_SUBNET", "10.1.0.0/16,fd00::/64"),
    ("BYWAY_VERBS_PARTITION_KEY", "0x8004"),
    ("BYWAY_VERBS_SERVICE_LEVEL", "5"),
    ("BYWAY_VERBS_TRAFFIC_CLASS", "106"),
    ("BYWAY_VERBS_MTU", "1024"),
    ("BYWAY_VERBS_RETRY_EXPONENT", "18"),
    ("BYWAY_VERBS_CACHE", "6 MiB"),
    ("BYWAY_LOG", "debug"),
];

fn refusal(name: &str, value: &str) -> String {
    Config::from_pairs([(name, value)]).unwrap_err().to_string()
}

#[test]
fn each_variable_sets_its_own_field() {
    let config = Config::from_pairs(EXAMPLE).unwrap();
    assert_eq!(config.transports, [Transport::Sm, Transport::Verbs(Some("mlx5_0".into()))]);
    assert_eq!(config.listen, Listen::At("[::1]:7000".parse().unwrap()));
    assert_eq!((config.credit, config.sm_slots, config.log), (96 << 10, 64, Some(LogLevel::Debug)));
    assert_eq!((config.departed_limit, &config.ports), (3 << 20, &Some(40000..=40099)));
    let timeouts = [config.connect_timeout, config.close_timeout, config.join_timeout];
    assert_eq!(timeouts, [1, 2, 3].map(Duration::from_secs));
    assert_eq!(config.silence_timeout, Duration::from_secs(4));
    let PortOptions { port, gid_index, partition_key, service_level, .. } = config.verbs;
    assert_eq!([port, gid_index, partition_key, service_level], [2, 3, 0x8004, 5].map(Some));
    assert_eq!(config.verbs.subnets, "10.1.0.0/16,fd00::/64".parse().ok());
    let PortOptions { traffic_class, mtu, retry_exponent, .. } = config.verbs;
    assert_eq!([traffic_class, mtu, retry_exponent], [106, 1024, 18].map(Some));
    assert_eq!(config.verbs.cache, Some(6 << 20));
}

#[test]
fn each_variable_is_shown_as_it_could_be_set() {
    let config = Config::from_pairs(EXAMPLE).unwrap();
    let shown: Vec<_> =
        config.variables().filter_map(|(name, value)| Some((name, value?))).collect();
    assert_eq!(shown, EXAMPLE.map(|(name, value)| (name, value.to_owned())));
}

#[test]
fn values_as_people_type_them_work_like_clean_ones() {
    let cases: [(&str, &str, &[&str]); 12] = [
        ("BYWAY_CREDIT", "2 MiB", &["2M", "2m", "2 MiB", "2MB\r", "2048k", "2097152", "0x200000"]),
        ("BYWAY_CREDIT", "1536 KiB", &["1.5M"]),
        ("BYWAY_CREDIT", "0", &["0"]),
        ("BYWAY_JOIN_TIMEOUT", "5m", &["300", " 300s ", "300 S", "5M", "5 minutes"]),
        ("BYWAY_JOIN_TIMEOUT", "500ms", &["500ms", "500 MS\r", "0.5", "0.5s"]),
        ("BYWAY_LISTEN", "any", &["ANY", " Any\r"]),
        ("BYWAY_LISTEN", "127.0.0.1:0", &["127.0.0.1"]),
        ("BYWAY_VERBS_PARTITION_KEY", "0xffff", &["0XFFFF", "65535"]),
        (
            "BYWAY_VERBS_SUBNET",
            "10.1.0.0/16,fd00::/64",
            &[
                " 10.1.2.3 / 16 , FD00::/64,\r",
                "10.1.0.0/16 fd00::1/64",
                "::FFFF:10.1.0.0/112;fd00::/64",
            ],
        ),
        ("BYWAY_VERBS_MTU", "4096", &["4K", "0x1000"]),
        ("BYWAY_LOG", "info", &["INFO", "1", "true"]),
        ("BYWAY_LOG", "off", &["Off", "0"]),
    ];
    for (name, clean, spellings) in cases {
        for &typed in spellings {
            let config = Config::from_pairs([(name, typed)]).unwrap();
            let shown = config.variables().find(|(shown, _)| *shown == name).unwrap().1;
            assert_eq!(shown.as_deref(), Some(clean), "{name}={typed:?}");
        }
    }
}

#[test]
fn blank_variables_and_those_of_others_change_nothing() {
    let blank = VARIABLES.iter().map(|variable| (variable.name, " \r"));
    let others = JOB_VARIABLES.into_iter().chain(["PATH", "BYWAYS"]).map(|name| (name, "x"));
    let config = Config::from_pairs(blank.chain(others)).unwrap();
    assert!(config.variables().eq(Config::default().variables()));
}

#[test]
fn a_bad_value_is_named_with_its_variable_and_the_choices() {
    let cases: [(&str, &str, &[&str]); 12] = [
        ("BYWAY_VERBS_SUBNET", "such as 10.1.0.0/16", &["eth0", "10.1.0.0", "10.0.0.0/8,::/129"]),
        ("BYWAY_SILENCE_TIMEOUT", "4s to 24h", &["0", "3.9", "2d", "never"]),
        ("BYWAY_CREDIT", "0 to 32 MiB", &["33M", "4G", "-1", "1,5M", "lots"]),
        ("BYWAY_CONNECT_TIMEOUT", "1ms to 365d", &["0", "-1", "inf", "nan", "1e30", "9y", "soon"]),
        ("BYWAY_LISTEN", "host, any, IP, IP:PORT", &["7000", "node0:7000", "0.0.0.0:70000"]),
        ("BYWAY_SM_SLOTS", "power of two from 2 to 65536", &["1", "100", "131072"]),
        ("BYWAY_VERBS_PORT", "1 to 255", &["0", "256", "0x"]),
        ("BYWAY_VERBS_PARTITION_KEY", "0x8001 to 0xffff", &["0", "0x8000", "0x10001", "ffff"]),
        ("BYWAY_VERBS_SERVICE_LEVEL", "0 to 15", &["16"]),
        ("BYWAY_VERBS_MTU", "256, 512, 1024, 2048, 4096", &["1500", "8192"]),
        ("BYWAY_VERBS_RETRY_EXPONENT", "1 to 31", &["0", "32", "5ms"]),
        ("BYWAY_LOG", "off, error, warn, info, debug, trace", &["loud"]),
    ];
    for (name, choices, values) in cases {
        for value in values {
            let message = refusal(name, value);
            assert!(message.starts_with(&format!("{name}: `{value}` is not")), "{message}");
            assert!(message.contains(choices), "{message}");
        }
    }
}

#[test]
fn a_value_that_is_not_text_is_refused() {
    let pair = (OsStr::new("BYWAY_BTL"), OsStr::from_bytes(b"tcp:\xff"));
    assert!(Config::from_pairs([pair]).unwrap_err().to_string().ends_with("is not UTF-8 text"));
}

#[test]
fn a_misspelt_name_gets_the_nearest_and_all_the_others() {
    for name in ["BYWAY_BLT", "BYWAY_btl", "BYWAY_BTLS"] {
        let message = refusal(name, "sm");
        assert!(message.starts_with(&format!("{name}: no such setting (did you mean BYWAY_BTL?)")));
        assert!(EXAMPLE.iter().all(|(known, _)| message.contains(known)), "{message}");
    }
}

#[test]
fn the_value_of_an_unknown_name_is_not_repeated() {
    assert!(!refusal("BYWAY_SECRET", "open sesame").contains("sesame"));
}

proptest! {
    #[test]
    fn any_value_is_refused_or_can_be_read_back(
        (name, _) in prop::sample::select(&EXAMPLE),
        typed in r"\PC{0,8}|(0x)?[0-9]{1,22}([.e][0-9]{1,22})? ?(k|m|ms|s|h|d|y)?",
    ) {
        if let Ok(config) = Config::from_pairs([(name, &*typed)]) {
            let shown = config.variables().filter_map(|(name, value)| Some((name.into(), value?)));
            prop_assert!(Config::from_pairs(shown).unwrap().variables().eq(config.variables()));
        }
    }
}

#[test]
fn ports_are_read_as_firewalls_write_them() {
    for text in ["7000-7009", " 7000 - 7009\r", "7000:7009"] {
        assert_eq!(Config::from_pairs([("BYWAY_PORTS", text)]).unwrap().ports, Some(7000..=7009));
    }
    for text in ["7009-7000", "0-9", "1-65536", "many"] {
        assert!(refusal("BYWAY_PORTS", text).contains("a range of ports"), "{text}");
    }
}
