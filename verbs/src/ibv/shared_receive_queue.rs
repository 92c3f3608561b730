//! Shared receive queues.

use std::sync::Arc;
use std::{io, ptr};

use super::context::Context;
use super::domain::Pd;
use super::object::{self, Object};
use super::sys;
use crate::provider::ReceiveRequest;
use crate::{PostError, ReceiveCapacity};

/// A shared receive queue.
#[derive(Clone)]
pub struct Srq {
    object: Arc<Object<sys::ibv_srq, Pd>>,
    post: sys::PostReceive<sys::ibv_srq>,
}

impl Srq {
    pub(super) fn new(pd: &Pd, capacity: ReceiveCapacity) -> io::Result<Self> {
        let mut attr = sys::ibv_srq_init_attr {
            srq_context: ptr::null_mut(),
            attr: sys::ibv_srq_attr {
                max_wr: capacity.depth,
                max_sge: capacity.entries,
                srq_limit: 0,
            },
        };
        let library = pd.context().library;
        let post = object::supported(pd.context().table().post_srq_recv)?;
        // SAFETY: the domain is alive, and the new queue holds it.
        let srq = unsafe {
            let raw = (library.ibv_create_srq)(pd.raw(), &mut attr);
            Object::new(raw, library.ibv_destroy_srq, pd.clone())
        }?;
        Ok(Self { object: Arc::new(srq), post })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.object.raw()
    }

    pub(super) fn context(&self) -> &Context {
        self.object.parents.context()
    }

    #[inline]
    pub(super) fn post(&mut self, chain: &[ReceiveRequest]) -> Result<(), PostError> {
        // SAFETY: the queue is alive, and a lent chain is a valid list of `ibv_recv_wr`.
        object::post(chain, |first, failed| unsafe { (self.post)(self.raw(), first, failed) })
    }
}
