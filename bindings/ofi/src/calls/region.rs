//! fi_mr(3).

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use byway_pml::KeyId;

use super::DomainFid;
use crate::boundary::{Object, PLAIN, header, only, output, zeroed};
use crate::domain::Domain;
use crate::errno::{Errno, Result};
use crate::info::{REMOTE_WAYS, TX_WAYS};
use crate::sys::*;

struct Registration {
    domain: Arc<Domain>,
    /// If peers may reach it.
    id: Option<KeyId>,
}

type Fid = Object<fid_mr, Registration>;

static FID: fi_ops = fi_ops {
    close: call!(|region| Fid::close(region, |it| it
        .id
        .map_or(Ok(()), |id| it.domain.close_region(id)))),
    // A region is enabled from the start.
    control: call!(|_region, command, _argument| {
        Errno::NOSYS.unless(command as u32 == FI_ENABLE).map(|()| 0)
    }),
    ..PLAIN
};

pub static OPS: fi_ops_mr = fi_ops_mr {
    reg: call!(|domain, start, len, access, offset, key, flags, out, context| {
        let bytes = iovec { iov_base: start.cast_mut(), iov_len: len };
        register(domain, bytes, [access, offset, key, flags], out, context)
    }),
    regv: call!(|domain, list, count, access, offset, key, flags, out, context| {
        register(domain, only(list, count)?, [access, offset, key, flags], out, context)
    }),
    regattr: call!(|domain, attributes, flags, out| {
        Errno::INVAL.unless(!attributes.is_null() && (*attributes).auth_key_size == 0)?;
        // The list comes first, but later headers put it in a union.
        let bytes = only(*attributes.cast::<*const iovec>(), (*attributes).iov_count)?;
        let fi_mr_attr { access, offset, requested_key, context, .. } = *attributes;
        register(domain, bytes, [access, offset, requested_key, flags], out, context)
    }),
    ..rest!(fi_ops_mr)
};

/// # Safety
/// As fi_mr(3) says.
unsafe fn register(
    domain: *mut fid,
    bytes: iovec,
    [access, offset, key, flags]: [u64; 4],
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> Result<c_int> {
    Errno::BADFLAGS.unless(flags == 0)?;
    let start = bytes.iov_base.expose_provenance();
    let end = start.checked_add(bytes.iov_len).filter(|&end| end <= isize::MAX as usize);
    let end = end.filter(|&end| start != 0 || end == 0).ok_or(Errno::INVAL)?;
    Errno::INVAL.unless(offset == 0 && access & !(TX_WAYS | FI_RECV | REMOTE_WAYS) == 0)?;
    let id = (access & REMOTE_WAYS != 0).then_some(KeyId(key));
    let base = fid_mr { fid: header(FI_CLASS_MR, &FID, context), key, ..zeroed() };
    // SAFETY: passed on to the caller.
    unsafe {
        let (domain, out) = (DomainFid::inner(domain)?.clone(), output(out)?);
        if let Some(id) = id {
            domain.control(|objects| objects.open_region(id, start..end, access))?;
        }
        Ok(Fid::open(base, Registration { domain, id }, out))
    }
}
