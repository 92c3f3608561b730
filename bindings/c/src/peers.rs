//! Addresses, peers and events.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use byway::{Address, Peer};

use crate::arguments::{Out, Text, Timeout, allocate_text, array, given};
use crate::constants::*;
use crate::endpoint::Endpoint;
use crate::result::{Code, Messages, clear, code_of, guarded, keep};

pub type AddressBytes = [u8; ADDRESS_LEN];

#[repr(C)]
pub struct Event {
    pub kind: c_int,
    pub result: c_int,
    pub peer: u64,
    pub missed: u64,
    pub message: *const c_char,
}

thread_local! {
    static EVENT_MESSAGE: Messages = const { RefCell::new(Vec::new()) };
}

impl Event {
    /// An event of a kind that the header lacks is passed over.
    fn of(event: byway::Event) -> Option<Self> {
        let plain = |kind, peer| Self { kind, result: OK, peer, missed: 0, message: c"".as_ptr() };
        clear(&EVENT_MESSAGE);
        Some(match event {
            byway::Event::Joined(peer) => plain(JOINED, peer.to_bits()),
            byway::Event::Left(peer, why) => {
                let (result, message) = (code_of(&why), keep(&EVENT_MESSAGE, &why));
                Self { result, message, ..plain(LEFT, peer.to_bits()) }
            }
            byway::Event::Discarded(peer) => plain(DISCARDED, peer.to_bits()),
            byway::Event::Missed(missed) => Self { missed, ..plain(MISSED, ANY_PEER) },
            _ => return None,
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_get_address(
    endpoint: Option<&Endpoint>,
    address: Option<Out<AddressBytes>>,
) -> c_int {
    guarded(|| {
        let (endpoint, address) = (given!(endpoint), given!(address));
        endpoint.check_origin().map(|()| address.set(endpoint.address().to_bytes()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_address_to_text(
    address: Option<&AddressBytes>,
    text: Option<Out<[u8; ADDRESS_TEXT_SIZE]>>,
) -> c_int {
    guarded(|| {
        let mut digits = [0; ADDRESS_TEXT_SIZE];
        hex::encode_to_slice(given!(address), &mut digits[..2 * ADDRESS_LEN]).expect("it fits");
        given!(text).set(digits);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_address_from_text(
    text: Option<Text>,
    address: Option<Out<AddressBytes>>,
) -> c_int {
    guarded(|| {
        let (text, address) = (given!(text), given!(address));
        let mut digits = String::from_utf8_lossy(text.bytes()).into_owned();
        // An editor may have put a byte order mark at the start of a file.
        digits.retain(|it| !it.is_whitespace() && it != '\u{feff}');
        let bytes = hex::decode(digits).map_err(|why| {
            Code::invalid(format_args!("an address's text is 128 hexadecimal digits: {why}"))
        })?;
        address.set(Address::from_bytes(&bytes)?.to_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_get_port(endpoint: Option<&Endpoint>, port: Option<Out<u16>>) -> c_int {
    guarded(|| {
        let (endpoint, port) = (given!(endpoint), given!(port));
        endpoint.check_origin().map(|()| port.set(endpoint.address().port()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_add_peer(
    endpoint: Option<&Endpoint>,
    address: *const c_void,
    len: usize,
    peer: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let (endpoint, peer) = (given!(endpoint), given!(peer));
        // SAFETY: the caller has that many bytes.
        let address = Address::from_bytes(unsafe { array(address.cast(), len, "address") }?)?;
        endpoint.with(|core| core.add_peer(&address)).map(|it| peer.set(it.to_bits()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_connect(
    endpoint: Option<&Endpoint>,
    service: Option<Text>,
    peer: Option<Out<u64>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (endpoint, service, peer) = (given!(endpoint), given!(service), given!(peer));
        let service = String::from_utf8_lossy(service.bytes());
        peer.set(endpoint.timed(timeout, |timed| timed.connect(&service))?.to_bits());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_transports_to(
    endpoint: Option<&Endpoint>,
    peer: u64,
    names: Option<Out<*mut c_char>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (names, peer) = (names.map(|it| it.preset(null_mut())), Peer::from_bits(peer));
        let rails = given!(endpoint).timed(timeout, |timed| timed.transports_to(peer));
        let rails = rails.map_err(Code::of_looking)?;
        names.map_or(Ok(()), |names| allocate_text(rails.join(",")).map(|text| names.set(text)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_remove_peer(
    endpoint: Option<&Endpoint>,
    peer: u64,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        Ok(given!(endpoint).timed(timeout, |timed| timed.remove_peer(Peer::from_bits(peer)))?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_cut_off(endpoint: Option<&Endpoint>, peer: u64) -> c_int {
    guarded(|| given!(endpoint).with(|core| core.cut_off(Peer::from_bits(peer))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_stop_accepting(endpoint: Option<&Endpoint>) -> c_int {
    guarded(|| given!(endpoint).with(|core| core.stop_accepting()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_next_event(
    endpoint: Option<&Endpoint>,
    event: Option<Out<Event>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (endpoint, event) = (given!(endpoint), given!(event));
        event.set(
            endpoint.look(timeout, |core, _| core.next_event()?.map(Event::of).transpose())??,
        );
        Ok(())
    })
}
