//! The suite on each kind of fake device, and what only a fake can show.

mod allocation;
mod choice;
mod connecting;
mod strictness;
#[path = "../suite/mod.rs"]
mod suite;

use byway_verbs::fake::{Fabric, Model};
use byway_verbs::{Device, PortOptions};
use suite::rig::Devices;

/// A fabric of two devices, both open.
fn open(models: [Model; 2]) -> (Fabric, Devices<Fabric>) {
    let fabric = Fabric::new(models);
    let devices = ["fake0", "fake1"]
        .map(|name| Device::open(&fabric, Some(name), &PortOptions::default()).unwrap());
    (fabric, devices.into())
}

fn two(model: impl FnMut(u8) -> Model) -> (Fabric, Devices<Fabric>) {
    open([0, 1].map(model))
}

mod roce {
    crate::suite::instantiate!(on crate::two(crate::Model::roce).1);
}

mod infiniband {
    crate::suite::instantiate!(on crate::two(crate::Model::infiniband).1);
}

mod meagre {
    crate::suite::instantiate!(on crate::two(crate::Model::meagre).1);
}
