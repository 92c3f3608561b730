//! The kinds of value that a variable can have: how each is read, and written back.
//!
//! The text comes trimmed. Each refusal says what would have been valid.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use byway_btl::control::SILENCE_RANGE;
use byway_pml::CREDIT_RANGE;

use super::{LogLevel, SettingError};
use crate::{Listen, Subnets};

type Parsed<T> = Result<T, SettingError>;

/// Zero is left out, since some would mean "at once" by it and others "never".
const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_hours(365 * 24);

fn number(text: &str) -> Option<u32> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

pub fn number_in(text: &str, valid: RangeInclusive<u32>) -> Parsed<u32> {
    number(text).filter(|number| valid.contains(number)).ok_or_else(|| {
        SettingError::invalid(text, format!("a number from {} to {}", valid.start(), valid.end()))
    })
}

pub fn partition_key(text: &str) -> Parsed<u32> {
    // The top bit is the membership, and partition 0 marks an unused entry of a port's table.
    number(text).filter(|key| matches!(key, 0x0001..=0x7fff | 0x8001..=0xffff)).ok_or_else(|| {
        SettingError::invalid(text, "a partition key: 0x0001 to 0x7fff, or 0x8001 to 0xffff")
    })
}

pub fn subnets(text: &str) -> Parsed<Subnets> {
    text.parse().map_err(|error| {
        SettingError::invalid(text, format!("a list such as 10.1.0.0/16,fd00::/64: {error}"))
    })
}

pub fn mtu(text: &str) -> Parsed<u32> {
    bytes(text)
        .and_then(|mtu| u32::try_from(mtu).ok())
        .filter(|bytes| bytes.is_power_of_two() && (256..=4096).contains(bytes))
        .ok_or_else(|| SettingError::invalid(text, "one of: 256, 512, 1024, 2048, 4096"))
}

pub fn slots(text: &str) -> Parsed<u32> {
    number(text)
        .filter(|&slots| byway_btl::sm::is_valid_ring(slots))
        .ok_or_else(|| SettingError::invalid(text, "a power of two from 2 to 65536"))
}

/// These are sizes of memory, so `K`, `KB` and `KiB` all mean 1,024.
fn bytes(text: &str) -> Option<u64> {
    let size = || parse_size::Config::new().with_binary().parse_size(text).ok();
    number(text).map(u64::from).or_else(size)
}

pub fn size(text: &str) -> Parsed<u64> {
    bytes(text).ok_or_else(|| SettingError::invalid(text, "a size, such as 65536, 512K or 2 GiB"))
}

pub fn credit(text: &str) -> Parsed<u32> {
    let credit = bytes(text).and_then(|bytes| bytes.try_into().ok());
    credit.filter(|bytes| CREDIT_RANGE.contains(bytes)).ok_or_else(|| {
        let most = show_bytes((*CREDIT_RANGE.end()).into());
        SettingError::invalid(
            text,
            format!("a size from 0 to {most}, such as 65536, 512K or 8 MiB"),
        )
    })
}

/// In the largest unit that loses nothing.
pub fn show_bytes(bytes: u64) -> String {
    match bytes.trailing_zeros() {
        10..20 => format!("{} KiB", bytes >> 10),
        20..64 => format!("{} MiB", bytes >> 20),
        _ => bytes.to_string(),
    }
}

pub fn timeout(text: &str) -> Parsed<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // In lower case `5M` is five minutes, and not five months.
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    duration.filter(|duration| TIMEOUTS.contains(duration)).ok_or_else(|| {
        SettingError::invalid(text, "a time from 1ms to 365d, such as 30 (seconds), 500ms or 2min")
    })
}

pub fn silence(text: &str) -> Parsed<Duration> {
    timeout(text).ok().filter(|time| SILENCE_RANGE.contains(time)).ok_or_else(|| {
        SettingError::invalid(text, "a time from 4s to 24h, such as 10 (seconds) or 2min")
    })
}

pub fn show_timeout(timeout: Duration) -> String {
    humantime::format_duration(timeout).to_string()
}

pub fn listen(text: &str) -> Parsed<Listen> {
    let any_port = |ip: IpAddr| SocketAddr::new(ip, 0);
    match text.to_ascii_lowercase().as_str() {
        "host" => Ok(Listen::Host),
        "any" => Ok(Listen::Any),
        at => at.parse().or_else(|_| at.parse().map(any_port)).map(Listen::At).map_err(|_| {
            SettingError::invalid(text, "one of: host, any, IP, IP:PORT (0.0.0.0:7000, [::]:7000)")
        }),
    }
}

/// A range of ports, with the separator of Slurm or firewalld, or that of iptables.
pub fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', '–', ':']).unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err(SettingError::invalid(
            text,
            "a range of ports from 1 to 65535, such as 40000-40099",
        )),
    }
}

pub fn show_listen(listen: Listen) -> String {
    match listen {
        Listen::At(at) => at.to_string(),
        keyword => format!("{keyword:?}").to_lowercase(),
    }
}

pub fn log_level(text: &str) -> Parsed<Option<LogLevel>> {
    Ok(Some(match text.to_ascii_lowercase().as_str() {
        "off" | "0" | "false" | "no" => return Ok(None),
        "error" => LogLevel::Error,
        "warn" | "warning" => LogLevel::Warn,
        "info" | "on" | "1" | "true" | "yes" => LogLevel::Info,
        "debug" => LogLevel::Debug,
        "trace" => LogLevel::Trace,
        _ => {
            return Err(SettingError::invalid(
                text,
                "one of: off, error, warn, info, debug, trace",
            ));
        }
    }))
}

pub fn show_log_level(level: Option<LogLevel>) -> String {
    level.map_or("off".into(), |level| format!("{level:?}").to_lowercase())
}
