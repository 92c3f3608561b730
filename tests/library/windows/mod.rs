//! One-sided access, by subject. Unless a test says so, a window's owner never waits or polls.

mod atomicity;
mod flushes;
mod groups;
mod locks;
mod model;
mod operations;
mod ownership;
mod refusals;
mod signals;
mod wire;

use byway::{Element, Endpoint, Key, RemoteWindow, Rights, Window};

use crate::rig::Side;

/// Attaches `origin` to all of a window, with every right.
fn attach<B>(origin: &Endpoint, window: &Window<B>) -> RemoteWindow {
    origin.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap()
}

/// Sends a key to all of a window to a side that has a thread of its own, to [`accept`].
fn offer<B>(owner: &Side, window: &Window<B>) -> Key {
    let key = window.key(.., Rights::all()).unwrap();
    owner.send(owner.tag(0), key.as_bytes()).unwrap();
    key
}

fn accept(origin: &Side) -> RemoteWindow {
    origin.attach(&origin.recv_vec(origin.tag(0), 4096).unwrap().0).unwrap()
}

/// A window of `len` zeroed bytes, as its owner and an origin see it.
pub fn open(origin: &Endpoint, owner: &Endpoint, len: usize) -> (Window, RemoteWindow) {
    let window = owner.window(len).unwrap();
    let remote = attach(origin, &window);
    (window, remote)
}

pub fn contents<T: Element>(window: &Window<impl Sized>) -> Vec<T> {
    let mut elements = vec![T::new_zeroed(); window.size() / size_of::<T>()];
    window.read(0, &mut elements).unwrap();
    elements
}
