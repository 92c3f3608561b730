//! One fake device that says it pins pages.

use byway_verbs::fake::{Counters, Fabric, Model};
use byway_verbs::{Access, Device, PortOptions, ProtectionDomain};

use crate::memory::Span;

pub struct Rig {
    pub fabric: Fabric,
    pub domain: ProtectionDomain<Fabric>,
}

impl Rig {
    pub fn new(cache: Option<usize>, change: impl FnOnce(&mut Model)) -> Self {
        let mut model = Model::roce(0);
        model.info.pins_pages = true;
        change(&mut model);
        let (fabric, mut options) = (Fabric::new([model]), PortOptions::default());
        options.cache = cache;
        let domain = ProtectionDomain::new(&Device::open(&fabric, None, &options).unwrap());
        Self { fabric, domain: domain.unwrap() }
    }

    pub fn sized(cache: usize) -> Self {
        Self::new(Some(cache), |_| {})
    }

    pub fn counters(&self) -> Counters {
        self.fabric.counters("fake0").unwrap()
    }

    /// Leases the span as a source, and says whether that was a hit.
    pub fn hits(&self, span: Span) -> bool {
        !span.lease(&self.domain, Access::REMOTE_READ).is_new()
    }

    /// Leases the span, and says whether the cache has it then.
    pub fn keeps(&self, span: Span, access: Access) -> bool {
        span.is_kept(&self.domain, access)
    }
}
