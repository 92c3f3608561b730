//! A fake device whose registrations really pin pages, as fixed buffers of an io_uring.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use byway_verbs::fake::Fabric;
use byway_verbs::{Lease, LocalKey, ProtectionDomain};
use io_uring::{IoUring, opcode, types};

use crate::memory::Span;
use crate::remaps::Card;
use crate::rig::Rig;

const SLOTS: u16 = 1024;

pub struct Pinning {
    rig: Rig,
    ring: Arc<Mutex<Ring>>,
}

struct Ring {
    ring: IoUring,
    free: Vec<u16>,
    slots: HashMap<u32, u16>,
    pipe: (PipeReader, PipeWriter),
}

impl Ring {
    fn set(&self, slot: u16, iov_base: *mut libc::c_void, iov_len: usize) -> io::Result<()> {
        let buffer = [libc::iovec { iov_base, iov_len }];
        // SAFETY: the kernel pins the pages, and is only ever asked to read them.
        unsafe { self.ring.submitter().register_buffers_update(slot.into(), &buffer, None) }
    }
}

struct Pin(Arc<Mutex<Ring>>, LocalKey);

impl Drop for Pin {
    fn drop(&mut self) {
        let mut ring = self.0.lock().unwrap();
        let slot = ring.slots.remove(&self.1.0).unwrap();
        ring.set(slot, null_mut(), 0).unwrap();
        ring.free.push(slot);
    }
}

impl Pinning {
    pub fn new() -> Self {
        let ring = IoUring::new(2).expect("this test needs io_uring");
        ring.submitter().register_buffers_sparse(SLOTS.into()).unwrap();
        let (free, pipe) = ((0..SLOTS).collect(), io::pipe().unwrap());
        let ring = Arc::new(Mutex::new(Ring { ring, free, slots: HashMap::new(), pipe }));
        let (rig, shared) = (Rig::sized(2 << 20), Arc::clone(&ring));
        rig.fabric.pin_with(move |key, memory, _| {
            let mut ring = shared.lock().unwrap();
            let slot = ring.free.pop().unwrap();
            ring.set(slot, memory.as_ptr().cast(), memory.len())?;
            ring.slots.insert(key.0, slot);
            Ok(Box::new(Pin(Arc::clone(&shared), key)))
        });
        Self { rig, ring }
    }
}

impl Card for Pinning {
    type Provider = Fabric;

    fn domain(&self) -> &ProtectionDomain<Fabric> {
        &self.rig.domain
    }

    fn see(&self, lease: &Lease<Fabric>, span: Span) -> Vec<u8> {
        let key = lease.region().sge(0, 1).unwrap().key();
        let mut bytes = vec![0; span.len];
        let Ring { ring, slots, pipe, .. } = &mut *self.ring.lock().unwrap();
        let to = types::Fd(pipe.1.as_raw_fd());
        for (start, chunk) in (span.start..).step_by(1 << 15).zip(bytes.chunks_mut(1 << 15)) {
            let write = opcode::WriteFixed::new(to, start as _, chunk.len() as u32, slots[&key.0]);
            // SAFETY: the request reads pinned pages, and ends before the lock is let go.
            unsafe { ring.submission().push(&write.build()) }.unwrap();
            ring.submit_and_wait(1).unwrap();
            assert_eq!(ring.completion().next().unwrap().result(), chunk.len() as i32);
            pipe.0.read_exact(chunk).unwrap();
        }
        bytes
    }
}
