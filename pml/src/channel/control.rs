//! The control channels, as a trait, so that the simulator can stand in for them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use byway_btl::control::{
    Address, ConnectionManager, ControlError, Event, Incarnation, Listen, Reach,
};

use super::wireup::Message;

/// Each method is that of a [`ConnectionManager`].
pub trait Control: Send {
    fn address(&self) -> Address;
    fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<(), byway_btl::Error>;
    fn stop_listening(&mut self);
    fn dial(&mut self, callee: &Address) -> Result<(), ControlError>;
    fn send(
        &mut self,
        peer: Incarnation,
        message: &Message,
        descriptors: &[OwnedFd],
    ) -> Result<(), ControlError>;
    fn settle(&mut self, peer: Incarnation);
    fn hang_up(&mut self, peer: Incarnation);
    fn poll(&mut self) -> Option<(Incarnation, Event)>;
    fn signal(&self) -> BorrowedFd<'_>;
}

impl Control for ConnectionManager {
    fn address(&self) -> Address {
        self.address()
    }

    fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<(), byway_btl::Error> {
        self.listen(listen, reach)
    }

    fn stop_listening(&mut self) {
        self.stop_listening();
    }

    fn dial(&mut self, callee: &Address) -> Result<(), ControlError> {
        self.dial(callee)
    }

    fn send(
        &mut self,
        peer: Incarnation,
        message: &Message,
        descriptors: &[OwnedFd],
    ) -> Result<(), ControlError> {
        self.send(peer, message, descriptors)
    }

    fn settle(&mut self, peer: Incarnation) {
        self.settle(peer);
    }

    fn hang_up(&mut self, peer: Incarnation) {
        self.hang_up(peer);
    }

    fn poll(&mut self) -> Option<(Incarnation, Event)> {
        self.poll()
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}
