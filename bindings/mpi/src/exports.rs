//! The entry points, which are made from the table of functions.
//!
//! Each has one `unsafe` block, in which it converts its arguments. That is sound because MPI's rules make the program
//! answer for its pointers.

#![allow(
    clippy::undocumented_unsafe_blocks,
    clippy::unused_unit,
    clippy::redundant_closure,
    clippy::useless_conversion
)]
#![allow(unused_unsafe, unused_variables, reason = "some functions are plain, or left out")]

use std::ffi::{c_char, c_int, c_void};

use crate::abi::*;
use crate::arguments::FromC;
use crate::boundary::{left_out, run};
use crate::error::Subject;
use crate::{calls, shortcuts};

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
