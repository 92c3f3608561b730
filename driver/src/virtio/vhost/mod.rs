//! The vhost-user transport, where the device is a switch in another process: the back end. The
//! protocol is that of `docs/interop/vhost-user.rst` in QEMU.
//!
//! The back end is shown the port's buffers and rings, and no other memory. Each connection gets new
//! rings, so one that ended at any point leaves nothing to repair. The port stays on the old rings,
//! as if its device had stalled, until the next back end is ready. By then the last has let go of
//! the buffers, which it may not have done when its socket closed.

mod handshake;
mod keeper;
mod notification;
mod socket;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use byway_process::Plugged;

use self::handshake::{POOL_ADDRESS, Terms};
use self::keeper::Keeper;
use self::notification::{Interrupt, Kick};
pub use self::socket::Role;
use self::socket::Socket;
use super::USUAL_MTU;
use super::net::{self, Transport, Virtio};
use super::queues::Queues;
use super::ring::Buffers;
use crate::error::During;
use crate::pages::Pages;
use crate::{Options, Result};

/// A virtio device that is a vhost-user back end.
pub struct Vhost {
    name: String,
    keeper: Keeper,
    interrupt: Arc<Interrupt>,
}

impl Vhost {
    /// Starts the back end at the socket `path`. A server waits a few seconds for it to call.
    pub fn open(path: &str, role: Role, options: &Options) -> Result<Virtio<Self>> {
        let _plugged = Plugged::streams();
        let socket = Socket::open(path, role)?;
        // The protocol has no way to ask for the switch's MTU.
        let (name, mac, mtu) =
            (socket.name().to_owned(), socket.mac(), options.mtu.unwrap_or(USUAL_MTU));
        let pool = net::pool(mtu, options, Pages::shared)?;
        let interrupt = Arc::new(Interrupt::new().during("make a port's signal")?);
        let terms = Terms::new(&name, options, pool.pages(), interrupt.clone())?;
        let (keeper, queues) = Keeper::start(socket, terms)?;
        let buffers = Buffers { pool, base: POOL_ADDRESS, mtu };
        Ok(Virtio::new(Self { name, keeper, interrupt }, queues, buffers, mac))
    }
}

impl Transport for Vhost {
    type Doorbell = Kick;

    fn name(&self) -> &str {
        &self.name
    }

    fn is_link_up(&mut self) -> Result<bool> {
        Ok(self.keeper.is_connected())
    }

    #[inline(always)]
    fn has_restarted(&self) -> bool {
        self.keeper.has_queues()
    }

    fn take_queues(&mut self) -> Option<Queues<Kick>> {
        self.keeper.take_queues()
    }

    fn interrupt(&self) -> BorrowedFd<'_> {
        self.interrupt.signal()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.interrupt.clear();
        Ok(())
    }
}
