//! Address vectors. Both kinds are a table, and an `fi_addr_t` is an index in it.
//!
//! Each bound endpoint keeps the same table with its own names for the peers.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use byway::Address;

use crate::boundary::{
    Object, PLAIN, Unsupported, array, copy_out, copy_text, header, table, zeroed,
};
use crate::domain::{Domain, Member, State};
use crate::errno::{Errno, Result};
use crate::sys::*;

#[derive(Default)]
pub struct AddressVector {
    pub addresses: Vec<Option<Address>>,
    vacant: BTreeSet<usize>,
    pub endpoints: Vec<usize>,
}

impl AddressVector {
    fn get(&self, index: fi_addr_t) -> Result<Address> {
        self.addresses.get(index as usize).copied().flatten().ok_or(Errno::INVAL)
    }
}

impl State {
    fn set_address(&mut self, vector: usize, index: usize, address: Option<Address>) {
        let vector = &mut self.vectors[vector];
        vector.addresses.resize(vector.addresses.len().max(index + 1), None);
        vector.addresses[index] = address;
        vector.endpoints.iter().for_each(|&key| self.endpoints[key].set_peer(index, address));
    }

    /// Takes the lowest index that is free.
    fn insert_address(&mut self, key: usize, address: Address) -> fi_addr_t {
        let vector = &mut self.vectors[key];
        let index = vector.vacant.pop_first().unwrap_or(vector.addresses.len());
        self.set_address(key, index, Some(address));
        index as fi_addr_t
    }

    /// The connection stays: another index may name the peer, and it may still send.
    fn remove_address(&mut self, key: usize, index: fi_addr_t) -> Result<()> {
        self.vectors[key].get(index)?;
        self.vectors[key].vacant.insert(index as usize);
        self.set_address(key, index as usize, None);
        Ok(())
    }
}

/// Returns how many of the names were good.
///
/// # Safety
/// `indices` and `errors` must be null, or have room for an answer to each name.
unsafe fn insert(
    vector: &Member,
    names: &[[u8; Address::LEN]],
    indices: *mut fi_addr_t,
    errors: *mut c_int,
) -> c_int {
    vector.domain.control(|state| {
        let insert = |(n, name): (usize, &[u8; Address::LEN])| {
            let address = Address::from_bytes(name).inspect_err(|error| tracing::warn!("{error}"));
            let index = address.ok().map(|address| state.insert_address(vector.key, address));
            // SAFETY: passed on to the caller.
            unsafe {
                if !indices.is_null() {
                    indices.add(n).write(index.unwrap_or(FI_ADDR_UNSPEC));
                }
                if !errors.is_null() {
                    errors.add(n).write(index.map_or(Errno::INVAL.0, |_| 0));
                }
            }
            c_int::from(index.is_some())
        };
        names.iter().enumerate().map(insert).sum()
    })
}

/// The secret is left out.
fn describe(name: &[u8]) -> String {
    Address::from_bytes(name).map_or_else(|error| error.to_string(), |it| format!("{it:?}"))
}

pub type Fid = Object<fid_av, Member>;

static FID: fi_ops = fi_ops {
    close: call!(|vector| Fid::close(vector, |it| it.domain.control(|state| {
        Errno::BUSY.unless(state.vectors[it.key].endpoints.is_empty())?;
        state.vectors.remove(it.key);
        Ok(())
    }))),
    ..PLAIN
};

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: call!(|vector, names, count, indices, flags, context| {
        Errno::BADFLAGS.unless(flags & !(FI_MORE | FI_SYNC_ERR) == 0)?;
        let errors = if flags & FI_SYNC_ERR == 0 { std::ptr::null_mut() } else { context.cast() };
        Ok(insert(Fid::inner(vector)?, array(names.cast(), count)?, indices, errors))
    }),
    remove: call!(|vector, indices, count, flags| {
        Errno::BADFLAGS.unless(flags == 0)?;
        let (Member { domain, key }, indices) = (Fid::inner(vector)?, array(indices, count)?);
        domain.control(|state| {
            indices.iter().map(|&index| state.remove_address(*key, index)).fold(Ok(()), Result::and)
        })?;
        Ok(0)
    }),
    lookup: call!(|vector, index, name, room| {
        let Member { domain, key } = Fid::inner(vector)?;
        let address = domain.control(|state| state.vectors[*key].get(index))?;
        // A short buffer is no error here.
        copy_out(&address.to_bytes(), name, room.as_mut().ok_or(Errno::INVAL)?).or(Ok(0))
    }),
    straddr: call!(|_vector, name, buffer, room| {
        let text = describe(array(name.cast(), Address::LEN)?);
        let room = room.as_mut().ok_or(Errno::INVAL)?;
        copy_text(text.as_bytes(), buffer, std::mem::replace(room, text.len() + 1));
        Ok(buffer.cast_const())
    }),
    insertsvc: Unsupported::CALL,
    insertsym: Unsupported::CALL,
    av_set: Unsupported::CALL,
    ..zeroed()
};

/// # Safety
/// `out` must be writable.
pub unsafe fn open(
    domain: &Arc<Domain>,
    attributes: &mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> Result<c_int> {
    let is_plain = attributes.name.is_null() && attributes.flags & !FI_SYMMETRIC == 0;
    Errno::NOSYS.unless(is_plain && attributes.rx_ctx_bits == 0)?;
    match attributes.type_ {
        FI_AV_UNSPEC => attributes.type_ = FI_AV_TABLE,
        other => Errno::INVAL.unless(matches!(other, FI_AV_MAP | FI_AV_TABLE))?,
    }
    let member = domain.admit(|state| state.vectors.insert(AddressVector::default()));
    let face = fid_av { fid: header(FI_CLASS_AV, &FID, context), ops: table(&OPS) };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, member, out) }
}
