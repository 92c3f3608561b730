//! Lengths of time and sizes on the command line.

use std::time::Duration;

/// A day, which no run needs and no clock overflows on.
const MAX_SECONDS: f64 = 86_400.0;

pub fn seconds(text: &str) -> Result<Duration, String> {
    time(text, 1.0)
}

pub fn milliseconds(text: &str) -> Result<Duration, String> {
    time(text, 1e3)
}

fn time(text: &str, per_second: f64) -> Result<Duration, String> {
    let range = 0.0..=MAX_SECONDS * per_second;
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    let number = number.ok_or_else(|| format!("expected a number from 0 to {}", range.end()))?;
    Ok(Duration::from_secs_f64(number / per_second))
}

/// A number of bytes, perhaps with a binary suffix such as `K` or `MiB`.
pub fn bytes(text: &str) -> Result<usize, String> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let size = size.and_then(|size| size.try_into().ok());
    size.ok_or_else(|| format!("`{}` is not a size such as 8, 4K or 1MiB", text.trim()))
}

/// Sizes with commas between, in order and each once. `LEAST-MOST` doubles from the one to the other.
pub fn sizes(text: &str) -> Result<Vec<usize>, String> {
    let mut sizes = std::collections::BTreeSet::new();
    for item in text.split(',').filter(|item| !item.trim().is_empty()) {
        let (least, most) = item.split_once('-').unwrap_or((item, item));
        let (least, most) = (bytes(least)?, bytes(most)?);
        if !(1..=most).contains(&least) {
            return Err(format!("`{}` must start above 0, and go up", item.trim()));
        }
        let doubling = std::iter::successors(Some(least), |size| size.checked_mul(2));
        sizes.extend(doubling.take_while(|&size| size <= most));
    }
    Ok(sizes.into_iter().collect())
}
