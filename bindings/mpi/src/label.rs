//! The names that a program gives its objects.

use std::ffi::{CStr, c_int};
use std::sync::Mutex;

use byway_process::lock;

use crate::abi::MPI_MAX_OBJECT_NAME;
use crate::arguments::{Out, TextOut};
use crate::error::Result;

const CAPACITY: usize = MPI_MAX_OBJECT_NAME as usize;

#[derive(Default)]
pub struct Label(Mutex<Box<[u8]>>);

impl Label {
    pub fn new(name: &str) -> Self {
        Self(Mutex::new(name.as_bytes().into()))
    }

    /// As the standard says, a name that is too long is cut, and spaces at its end do not count.
    pub fn set(&self, name: &CStr) {
        let name = &name.to_bytes()[..name.count_bytes().min(CAPACITY - 1)];
        *lock(&self.0) = name.trim_ascii_end().into();
    }

    pub fn write_to(&self, name: TextOut, len: Out<c_int>) -> Result {
        len.give(name.write_text(&*lock(&self.0), CAPACITY)?)
    }
}
