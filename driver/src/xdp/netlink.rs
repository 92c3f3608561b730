//! Questions to the kernel's routing netlink.
//!
//! The kernel answers a request before `send` returns, so nothing here waits.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::LinkMessage;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The bytes of `struct nlmsghdr` and `struct ifinfomsg`, after which a link's attributes start.
const LINK_HEADERS_LEN: usize = 16 + 16;

/// A socket, which stays with the network namespace of the thread that opened it.
#[derive(Debug)]
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?))
    }

    /// Makes a request that has exactly one answer, which is `None` for a bare acknowledgement.
    pub fn ask(&self, request: Message, flags: u16) -> io::Result<Option<Message>> {
        parse(&self.exchange(request, flags)?)
    }

    /// An interface's attributes. They are left unparsed, as a new kernel may have some that a
    /// parser would reject.
    pub fn link(&self, index: u32) -> io::Result<Attributes> {
        let mut query = LinkMessage::default();
        query.header.index = index;
        let mut answer = self.exchange(Message::GetLink(query), 0)?;
        if answer.get(4..6) != Some(&libc::RTM_NEWLINK.to_ne_bytes()) {
            parse(&answer)?;
        }
        Ok(Attributes(answer.split_off(LINK_HEADERS_LEN.min(answer.len()))))
    }

    fn exchange(&self, request: Message, flags: u16) -> io::Result<Vec<u8>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut buffer = [0; 16384];
        let bytes = &mut buffer[..request.buffer_len()];
        request.serialize(bytes);
        net::send(&self.0, bytes, SendFlags::empty())?;
        let (len, _) = net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
        Ok(buffer[..len].into())
    }
}

fn parse(answer: &[u8]) -> io::Result<Option<Message>> {
    match NetlinkMessage::deserialize(answer).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(answer) => Ok(Some(answer)),
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(None),
    }
}

/// Attributes, some of which hold others.
pub struct Attributes(Vec<u8>);

impl Attributes {
    /// The value at the end of a path of attribute types, if it is there and has `N` bytes.
    pub fn get<const N: usize>(&self, path: &[u16]) -> Option<[u8; N]> {
        let value = path.iter().try_fold(self.0.clone(), |nest, &kind| {
            let mut attributes = NlasIterator::new(&nest[..]).map_while(Result::ok);
            Some(attributes.find(|it| it.kind() == kind)?.value().to_vec())
        });
        value?.try_into().ok()
    }
}
