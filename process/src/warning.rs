//! Warnings of a slow path, which a program that shows no diagnostics needs to hear most.

use std::sync::Mutex;

use crate::{Stderr, lock};

/// Prints `byway: MESSAGE` on standard error, unless this process has warned of `topic` already.
pub fn warn_once(topic: &str, message: impl FnOnce() -> String) {
    static TOPICS: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut topics = lock(&TOPICS);
    if !topics.iter().any(|warned| warned == topic) {
        topics.push(topic.into());
        drop(topics);
        Stderr::print(format!("byway: {}\n", message()));
    }
}
