//! What the kernel knows of a network interface.
//!
//! It is asked through a socket, because /sys may show another network namespace than the caller's.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINK, IFLA_LINK_NETNSID, IFLA_LINKINFO};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use super::netlink::{Attributes, Netlink};
use crate::error::During;
use crate::{Error, Mac, Result};

// From linux/ethtool.h. Each answer is a struct of 32-bit words, of which the first is the command.
const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
/// The words of the longest, `struct ethtool_drvinfo`.
const ETHTOOL_WORDS: usize = 49;

// From linux/if_link.h.
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;

/// What a VLAN interface stands for.
#[derive(Debug)]
pub struct Vlan {
    pub id: u16,
    pub parent: Interface,
}

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    socket: OwnedFd,
}

impl Interface {
    pub fn find(name: &str) -> Result<Self> {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
                .during("open a socket")?;
        match netdevice::name_to_index(&socket, name) {
            Ok(index) => Ok(Self { name: name.into(), index, socket }),
            Err(Errno::NODEV | Errno::INVAL) => Err(Error::unusable(
                format!("xdp/{name}"),
                "there is no such interface",
                "see `ip link`",
            )),
            Err(error) => Err(error).during("look up an interface"),
        }
    }

    /// Its address, unless it is not Ethernet.
    pub fn mac(&self) -> Result<Option<Mac>> {
        let answer = self.ask(libc::SIOCGIFHWADDR, None).during("read an interface's address")?;
        // SAFETY: this is the field that the request fills.
        let address = unsafe { answer.ifru_hwaddr };
        let mac = Mac(std::array::from_fn(|index| address.sa_data[index] as u8));
        Ok((address.sa_family == libc::ARPHRD_ETHER).then_some(mac))
    }

    pub fn mtu(&self) -> Result<usize> {
        let answer = self.ask(libc::SIOCGIFMTU, None).during("read an interface's MTU")?;
        // SAFETY: this is the field that the request fills.
        Ok(unsafe { answer.ifru_mtu } as usize)
    }

    /// Whether it is up and has a carrier.
    pub fn is_running(&self) -> Result<bool> {
        let answer = self.ask(libc::SIOCGIFFLAGS, None).during("read an interface's state")?;
        // SAFETY: this is the field that the request fills.
        Ok(i32::from(unsafe { answer.ifru_flags }) & libc::IFF_RUNNING != 0)
    }

    pub fn receive_queues(&self) -> Result<u32> {
        let channels = self.ethtool(ETHTOOL_GCHANNELS).during("count an interface's queues")?;
        // These are `rx_count` and `combined_count`.
        Ok(channels[5].saturating_add(channels[8]).max(1))
    }

    /// The descriptors in each of the card's own receive rings, or 0 if it has none.
    pub fn receive_ring_size(&self) -> Result<usize> {
        let rings = self.ethtool(ETHTOOL_GRINGPARAM).during("read an interface's ring sizes")?;
        // This is `rx_pending`.
        Ok(rings[5] as usize)
    }

    /// Its driver's name, and its device's address on its bus.
    pub fn driver(&self) -> Option<(String, String)> {
        let info = self.ethtool(ETHTOOL_GDRVINFO).ok()?;
        let text = |words: &[u32]| {
            let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
            bytes.take_while(|&byte| byte != 0).map(char::from).collect()
        };
        // These are `driver` and `bus_info`.
        Some((text(&info[1..9]), text(&info[25..33])))
    }

    /// All that routing netlink says of it.
    pub fn attributes(&self) -> Result<Attributes> {
        Netlink::open().and_then(|netlink| netlink.link(self.index)).during("look up an interface")
    }

    /// Its tag and its parent, if it is an 802.1Q VLAN that lies directly on an interface of this
    /// network namespace. Any other kind is used as it is, and the kernel tags its frames.
    pub fn vlan(&self) -> Result<Option<Vlan>> {
        let Some((id, index)) = vlan_in(&self.attributes()?) else { return Ok(None) };
        let name = netdevice::index_to_name(&self.socket, index).during("find a VLAN's parent")?;
        let parent = Self::find(&name)?;
        Ok((!is_vlan(&parent.attributes()?)).then_some(Vlan { id, parent }))
    }

    /// The answer to an ethtool command, which is all zeros if the driver has no notion of it.
    fn ethtool(&self, command: u32) -> io::Result<[u32; ETHTOOL_WORDS]> {
        let mut words = [0; ETHTOOL_WORDS];
        words[0] = command;
        match self.ask(libc::SIOCETHTOOL, Some(&mut words)) {
            Err(error) if error.raw_os_error() != Some(libc::EOPNOTSUPP) => Err(error),
            _ => Ok(words),
        }
    }

    /// Makes one of the requests above, of which only ethtool's take an argument.
    fn ask(
        &self,
        question: libc::c_ulong,
        words: Option<&mut [u32; ETHTOOL_WORDS]>,
    ) -> io::Result<libc::__c_anonymous_ifr_ifru> {
        // SAFETY: it holds only integers and raw pointers.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (slot, byte) in request.ifr_name.iter_mut().zip(self.name.bytes()) {
            *slot = byte as _;
        }
        if let Some(words) = words {
            request.ifr_ifru.ifru_data = std::ptr::from_mut(words).cast();
        }
        // SAFETY: these requests write only to the `ifreq` and to the words that it points to.
        match unsafe { libc::ioctl(self.socket.as_raw_fd(), question as _, &raw mut request) } {
            0 => Ok(request.ifr_ifru),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn is_vlan(link: &Attributes) -> bool {
    link.get(&[IFLA_LINKINFO, IFLA_INFO_KIND]) == Some(*b"vlan\0")
}

/// The tag and the parent's index, for an 802.1Q VLAN whose parent is in its own namespace.
fn vlan_in(link: &Attributes) -> Option<(u16, u32)> {
    let setting = |kind| link.get(&[IFLA_LINKINFO, IFLA_INFO_DATA, kind]);
    let is_plain = is_vlan(link)
        && setting(IFLA_VLAN_PROTOCOL)? == (libc::ETH_P_8021Q as u16).to_be_bytes()
        && link.get::<4>(&[IFLA_LINK_NETNSID]).is_none();
    let (id, parent) = (setting(IFLA_VLAN_ID)?, link.get(&[IFLA_LINK])?);
    is_plain.then_some((u16::from_ne_bytes(id), u32::from_ne_bytes(parent)))
}
