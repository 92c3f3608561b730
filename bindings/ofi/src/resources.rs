//! The objects that endpoints are bound to: completion queues, counters and address vectors.

use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::errno::{Errno, Result};

/// A domain's objects of one kind, each with the keys of the endpoints that are bound to it.
#[derive(Default)]
pub struct Resources<T>(Slab<(T, Vec<usize>)>);

impl<T> Resources<T> {
    pub fn insert(&mut self, resource: T) -> usize {
        self.0.insert((resource, Vec::new()))
    }

    /// Fails while an endpoint is bound to it.
    pub fn remove(&mut self, key: usize) -> Result<()> {
        Errno::BUSY.unless(self.endpoints(key).is_empty()).map(|()| _ = self.0.remove(key))
    }

    #[inline(always)]
    pub fn endpoints(&self, key: usize) -> &[usize] {
        &self.0[key].1
    }

    pub fn bind(&mut self, key: usize, endpoint: usize) {
        if !self.endpoints(key).contains(&endpoint) {
            self.0[key].1.push(endpoint);
        }
    }

    /// Unbinds an endpoint from all of them.
    pub fn unbind(&mut self, endpoint: usize) {
        self.0.iter_mut().for_each(|(_, (_, bound))| bound.retain(|&it| it != endpoint));
    }
}

impl<T> Index<usize> for Resources<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: usize) -> &T {
        &self.0[key].0
    }
}

impl<T> IndexMut<usize> for Resources<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut T {
        &mut self.0[key].0
    }
}
