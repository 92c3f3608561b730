//! The arguments that a datatype was made from, as `MPI_Type_get_contents` gives them back.

use std::ffi::c_int;

use super::Datatype;
use crate::handle::{Kept, Ref};

pub struct Contents {
    pub combiner: c_int,
    pub integers: Vec<c_int>,
    pub addresses: Vec<i64>,
    pub large_counts: Vec<i64>,
    pub datatypes: Vec<Kept<Datatype>>,
    /// The constructor was a form for large counts.
    is_large: bool,
}

impl Contents {
    pub fn new(combiner: c_int, is_large: bool, datatypes: &[Ref<Datatype>]) -> Self {
        let datatypes = datatypes.iter().map(|it| it.keep()).collect();
        let (integers, addresses, large_counts) = Default::default();
        Self { combiner, integers, addresses, large_counts, datatypes, is_large }
    }

    /// Adds arguments that are `int` in either form.
    pub fn integers(mut self, integers: &[c_int]) -> Self {
        self.integers.extend(integers);
        self
    }

    /// Adds arguments that are `int` in the plain form.
    pub fn numbers(mut self, numbers: impl IntoIterator<Item = i64>) -> Self {
        match self.is_large {
            true => self.large_counts.extend(numbers),
            false => self.integers.extend(numbers.into_iter().map(|it| it as c_int)),
        }
        self
    }

    /// The same, for counts.
    pub fn counts(self, counts: &[usize]) -> Self {
        self.numbers(counts.iter().map(|&it| it as i64))
    }

    /// Adds arguments that are `MPI_Aint` in the plain form.
    pub fn addresses(mut self, addresses: &[i64]) -> Self {
        if self.is_large { &mut self.large_counts } else { &mut self.addresses }.extend(addresses);
        self
    }

    /// How many integers, addresses, large counts and datatypes there are.
    pub fn lengths(&self) -> [usize; 4] {
        [self.integers.len(), self.addresses.len(), self.large_counts.len(), self.datatypes.len()]
    }
}
