//! fi_av(3).

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use byway::Address;

use crate::address_vector::AddressVector;
use crate::boundary::{Object, Output, PLAIN, array, copy_out, copy_text, header, table};
use crate::domain::{Domain, Handle};
use crate::errno::{Errno, Result};
use crate::sys::*;

/// Returns how many of the names were good.
///
/// # Safety
/// `indices` and `errors` must be null, or have room for an answer to each name.
unsafe fn insert(
    vector: &Handle,
    names: &[[u8; Address::LEN]],
    indices: *mut fi_addr_t,
    errors: *mut c_int,
) -> c_int {
    vector.domain.control(|objects| {
        let insert = |(n, name): (usize, &[u8; Address::LEN])| {
            let address = Address::from_bytes(name).inspect_err(|error| tracing::warn!("{error}"));
            let index = address.ok().map(|address| objects.insert_address(vector.key, address));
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

pub type Fid = Object<fid_av, Handle>;

static FID: fi_ops = fi_ops {
    close: call!(|vector| Fid::close(vector, |it| {
        it.domain.control(|objects| objects.vectors.remove(it.key))
    })),
    ..PLAIN
};

static OPS: fi_ops_av = fi_ops_av {
    insert: call!(|vector, names, count, indices, flags, context| {
        Errno::BADFLAGS.unless(flags & !(FI_MORE | FI_SYNC_ERR) == 0)?;
        let errors = if flags & FI_SYNC_ERR == 0 { std::ptr::null_mut() } else { context.cast() };
        Ok(insert(Fid::inner(vector)?, array(names.cast(), count)?, indices, errors))
    }),
    remove: call!(|vector, indices, count, flags| {
        Errno::BADFLAGS.unless(flags == 0)?;
        let (Handle { domain, key }, indices) = (Fid::inner(vector)?, array(indices, count)?);
        domain.control(|objects| {
            let remove = |&index| objects.remove_address(*key, index);
            indices.iter().map(remove).fold(Ok(()), Result::and)
        })?;
        Ok(0)
    }),
    lookup: call!(|vector, index, name, room| {
        let Handle { domain, key } = Fid::inner(vector)?;
        let address = domain.control(|objects| objects.vectors[*key].get(index as usize))?;
        // A short buffer is no error here.
        copy_out(&address.to_bytes(), name, room.as_mut().ok_or(Errno::INVAL)?).or(Ok(0))
    }),
    straddr: call!(|_vector, name, buffer, room| {
        let text = describe(array(name.cast(), Address::LEN)?);
        let room = room.as_mut().ok_or(Errno::INVAL)?;
        copy_text(text.as_bytes(), buffer, std::mem::replace(room, text.len() + 1));
        Ok(buffer.cast_const())
    }),
    ..rest!(fi_ops_av: insertsvc, insertsym, av_set)
};

pub fn open(
    domain: &Arc<Domain>,
    attributes: &mut fi_av_attr,
    out: Output<fid_av>,
    context: *mut c_void,
) -> Result<c_int> {
    let is_plain = attributes.name.is_null() && attributes.flags & !FI_SYMMETRIC == 0;
    Errno::NOSYS.unless(is_plain && attributes.rx_ctx_bits == 0)?;
    match attributes.type_ {
        FI_AV_UNSPEC => attributes.type_ = FI_AV_TABLE,
        other => Errno::INVAL.unless(matches!(other, FI_AV_MAP | FI_AV_TABLE))?,
    }
    let handle = domain.insert(|objects| objects.vectors.insert(AddressVector::default()));
    let base = fid_av { fid: header(FI_CLASS_AV, &FID, context), ops: table(&OPS) };
    Ok(Fid::open(base, handle, out))
}
