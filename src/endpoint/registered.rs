//! Making buffers that stay registered.

use crate::{Element, Endpoint, Error, Placement, Pool, Registered, Result};

impl Endpoint {
    /// Makes `count` registered buffers of `len` elements each, which are zero at first.
    pub fn pool<T: Element>(&self, count: usize, len: usize, place: Placement) -> Result<Pool<T>> {
        Pool::new(&self.worker, count, len, place)
    }

    /// Makes one registered buffer of `len` zeroed elements.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Registered<T>> {
        Ok(self.pool(1, len, Placement::default())?.take().expect("the pool has one buffer"))
    }

    /// Registers a vector's elements where they are. If that fails, the vector comes back.
    pub fn register<T: Element>(&self, vector: Vec<T>) -> Result<Registered<T>, (Error, Vec<T>)> {
        Registered::from_vec(&self.worker, vector)
    }
}
