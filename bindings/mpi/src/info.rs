//! Info objects. They need no running library.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use byway_process::lock;

use crate::abi::*;
use crate::handle::{Object, table};
use crate::library::Library;

type Text = Box<[u8]>;

/// Keys and their values, in the order in which they were first set.
#[derive(Default)]
pub struct Info(Mutex<Vec<(Text, Text)>>);

impl Object for Info {
    type Handle = MPI_Info;
    table!(Info);

    fn predefined(handle: MPI_Info) -> Option<Self> {
        let info = (handle == MPI_INFO_ENV).then(Self::environment)?;
        if let Ok(library) = Library::get() {
            info.set("maxprocs", library.world().size().to_string());
        }
        Some(info)
    }
}

impl Clone for Info {
    fn clone(&self) -> Self {
        Self(lock(&self.0).clone().into())
    }
}

impl Info {
    /// How the process was started, as far as is known without a running library.
    pub fn environment() -> Self {
        let info = Self::default();
        let set = |key, value: &OsStr| {
            if (1..MPI_MAX_INFO_VAL as usize).contains(&value.len()) {
                info.set(key, value.as_bytes());
            }
        };
        let mut words = std::env::args_os();
        set("command", &words.next().unwrap_or_default());
        set("argv", &Vec::from_iter(words).join(" ".as_ref()));
        set("arch", std::env::consts::ARCH.as_ref());
        set("wdir", std::env::current_dir().unwrap_or_default().as_ref());
        info
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.bytes(key.as_bytes()).map(|it| String::from_utf8_lossy(&it).into())
    }

    /// A value just as the program gave it.
    pub fn bytes(&self, key: &[u8]) -> Option<Text> {
        lock(&self.0).iter().find(|it| *it.0 == *key).map(|it| it.1.clone())
    }

    pub fn set(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let (mut pairs, key, value) = (lock(&self.0), key.as_ref(), value.as_ref().into());
        match pairs.iter_mut().find(|it| *it.0 == *key) {
            Some(pair) => pair.1 = value,
            None => pairs.push((key.into(), value)),
        }
    }

    /// Says whether the key was there.
    pub fn remove(&self, key: &[u8]) -> bool {
        lock(&self.0).extract_if(.., |it| *it.0 == *key).next().is_some()
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    pub fn key(&self, index: usize) -> Option<Text> {
        lock(&self.0).get(index).map(|it| it.0.clone())
    }
}
