//! The devices that have a driver here.

use crate::{e1000e, virtio};

/// A kind of PCI device that Byway has a driver for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// virtio-net.
    Virtio,
    /// Intel's 82574L.
    E1000e,
}

impl Model {
    /// The one with these vendor and device ids.
    pub(crate) fn of(ids: (u16, u16)) -> Option<Self> {
        let models = [(Self::Virtio, virtio::IDS), (Self::E1000e, e1000e::IDS)];
        models.into_iter().find(|(_, known)| known.contains(&ids)).map(|(model, _)| model)
    }
}
