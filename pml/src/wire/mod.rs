//! The formats of what crosses a rail: fragment headers, window keys, and lists of segments and of pages.
//!
//! This layer holds no state. `docs/wire-format.md` describes the same bytes.

mod header;
pub mod key;
pub mod pages;
pub mod segments;
mod site;

pub use header::{
    Body, Eager, Epochs, GARBLED, Label, Moved, Prefix, Reach, ReductionWords, is_report,
};
pub use site::{Place, Scope, Site, SiteWords};
