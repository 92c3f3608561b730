//! Handles to the fabric's objects. The last one to go destroys its object, and then lets go of
//! the object's parents. That takes the fabric's lock, so none is dropped while it is held.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::Fabric;
use super::state::{Id, Owner, State};
use crate::signal::Signal;

/// The kinds of handle, which keep one from being passed for another.
pub mod kind {
    pub enum Context {}
    pub enum Pd {}
    pub enum Cq {}
    pub enum Srq {}
    pub enum Qp {}
}

pub(super) struct Object {
    fabric: Fabric,
    owner: Owner,
    id: Id,
    _parents: Vec<Arc<Object>>,
}

impl Object {
    /// Whether both were made from one opening of a device.
    pub(super) fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.fabric.0, &other.fabric.0) && self.owner == other.owner
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.fabric.with(|state| state.destroy(self.id));
    }
}

/// An object of the fabric.
pub struct Handle<Kind>(pub(super) Arc<Object>, PhantomData<Kind>);

impl Handle<kind::Context> {
    pub(super) fn context(fabric: &Fabric, owner: Owner) -> Self {
        let object =
            Object { fabric: fabric.clone(), owner, id: owner.context, _parents: Vec::new() };
        Self(Arc::new(object), PhantomData)
    }
}

impl<Kind> Handle<Kind> {
    /// The handle of a new object that needs this one, and `others`, to stay.
    pub(super) fn child<Child>(&self, id: Id, others: &[&Arc<Object>]) -> Handle<Child> {
        let parents = others.iter().copied().chain([&self.0]).cloned().collect();
        let object =
            Object { fabric: self.0.fabric.clone(), owner: self.owner(), id, _parents: parents };
        Handle(Arc::new(object), PhantomData)
    }

    pub(super) fn id(&self) -> Id {
        self.0.id
    }

    pub(super) fn owner(&self) -> Owner {
        self.0.owner
    }

    /// Locks the fabric, and passes it with this object's id.
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut State, Id) -> T) -> T {
        self.0.fabric.with(|state| change(state, self.id()))
    }
}

impl<Kind> Clone for Handle<Kind> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0), PhantomData)
    }
}

/// An object with a descriptor.
pub struct Pollable<Kind> {
    pub(super) handle: Handle<Kind>,
    pub(super) signal: Signal,
}

impl<Kind> AsFd for Pollable<Kind> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
