//! The table of `BYWAY_*` variables. Parsing, the list of valid names and `byway info` all follow
//! from it, so a new setting is a field of [`Config`] and a row here.

use super::{Config, SettingError, Transport, read_secret, value};

/// A variable, and its field of a [`Config`].
pub struct Variable {
    pub name: &'static str,
    /// Sets the field from text that is trimmed and not empty.
    pub set: fn(&mut Config, &str) -> Result<(), SettingError>,
    /// The field as text, or nothing if the choice is left to Byway.
    pub show: fn(&Config) -> Option<String>,
}

/// The variables that place a process in a job. They are read when it joins.
pub const JOB_VARIABLES: [&str; 4] = ["BYWAY_RANK", "BYWAY_SIZE", "BYWAY_ROOT", "BYWAY_JOB_KEY"];

pub const VARIABLES: &[Variable] = &[
    Variable {
        name: "BYWAY_BTL",
        set: |config, text| Transport::parse_list(text).map(|list| config.transports = list),
        show: |config| {
            let entries: Vec<_> = config.transports.iter().map(Transport::to_string).collect();
            (!entries.is_empty()).then(|| entries.join(","))
        },
    },
    Variable {
        name: "BYWAY_LISTEN",
        set: |config, text| value::listen(text).map(|listen| config.listen = listen),
        show: |config| Some(value::show_listen(config.listen)),
    },
    Variable {
        name: "BYWAY_PORTS",
        set: |config, text| value::ports(text).map(|ports| config.ports = Some(ports)),
        show: |config| config.ports.as_ref().map(|it| format!("{}-{}", it.start(), it.end())),
    },
    Variable {
        name: "BYWAY_SECRET_FILE",
        set: |config, path| read_secret(path).map(|secret| config.secret = Some(secret)),
        show: |config| config.secret.map(|_| "(set)".into()),
    },
    Variable {
        name: "BYWAY_CREDIT",
        set: |config, text| value::credit(text).map(|bytes| config.credit = bytes),
        show: |config| Some(value::show_bytes(config.credit.into())),
    },
    Variable {
        name: "BYWAY_DEPARTED_LIMIT",
        set: |config, text| value::size(text).map(|bytes| config.departed_limit = bytes as usize),
        show: |config| Some(value::show_bytes(config.departed_limit as u64)),
    },
    Variable {
        name: "BYWAY_CONNECT_TIMEOUT",
        set: |config, text| value::timeout(text).map(|time| config.connect_timeout = time),
        show: |config| Some(value::show_timeout(config.connect_timeout)),
    },
    Variable {
        name: "BYWAY_CLOSE_TIMEOUT",
        set: |config, text| value::timeout(text).map(|time| config.close_timeout = time),
        show: |config| Some(value::show_timeout(config.close_timeout)),
    },
    Variable {
        name: "BYWAY_SILENCE_TIMEOUT",
        set: |config, text| value::silence(text).map(|time| config.silence_timeout = time),
        show: |config| Some(value::show_timeout(config.silence_timeout)),
    },
    Variable {
        name: "BYWAY_JOIN_TIMEOUT",
        set: |config, text| value::timeout(text).map(|time| config.join_timeout = time),
        show: |config| Some(value::show_timeout(config.join_timeout)),
    },
    Variable {
        name: "BYWAY_SM_SLOTS",
        set: |config, text| value::slots(text).map(|slots| config.sm_slots = slots),
        show: |config| Some(config.sm_slots.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_PORT",
        set: |config, text| value::number_in(text, 1..=255).map(|n| config.verbs.port = Some(n)),
        show: |config| config.verbs.port.map(|n| n.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_GID_INDEX",
        set: |config, text| {
            value::number_in(text, 0..=255).map(|n| config.verbs.gid_index = Some(n))
        },
        show: |config| config.verbs.gid_index.map(|n| n.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_SUBNET",
        set: |config, text| value::subnets(text).map(|list| config.verbs.subnets = Some(list)),
        show: |config| config.verbs.subnets.map(|list| list.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_PARTITION_KEY",
        set: |config, text| {
            value::partition_key(text).map(|key| config.verbs.partition_key = Some(key))
        },
        show: |config| config.verbs.partition_key.map(|key| format!("{key:#06x}")),
    },
    Variable {
        name: "BYWAY_VERBS_SERVICE_LEVEL",
        set: |config, text| {
            value::number_in(text, 0..=15).map(|n| config.verbs.service_level = Some(n))
        },
        show: |config| config.verbs.service_level.map(|n| n.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_TRAFFIC_CLASS",
        set: |config, text| {
            value::number_in(text, 0..=255).map(|n| config.verbs.traffic_class = Some(n))
        },
        show: |config| config.verbs.traffic_class.map(|n| n.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_MTU",
        set: |config, text| value::mtu(text).map(|bytes| config.verbs.mtu = Some(bytes)),
        show: |config| config.verbs.mtu.map(|bytes| bytes.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_RETRY_EXPONENT",
        set: |config, text| {
            value::number_in(text, 1..=31).map(|n| config.verbs.retry_exponent = Some(n))
        },
        show: |config| config.verbs.retry_exponent.map(|n| n.to_string()),
    },
    Variable {
        name: "BYWAY_VERBS_CACHE",
        set: |config, text| value::size(text).map(|size| config.verbs.cache = Some(size as usize)),
        show: |config| config.verbs.cache.map(|bytes| value::show_bytes(bytes as u64)),
    },
    Variable {
        name: "BYWAY_LOG",
        set: |config, text| value::log_level(text).map(|level| config.log = level),
        show: |config| Some(value::show_log_level(config.log)),
    },
];
