//! fi_endpoint(3) and fi_cm(3): opening, binding, naming and closing an endpoint.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::{atomic, enter, message, rma};
use crate::boundary::{Object, PLAIN, Unsupported, copy_out, header, table, zeroed};
use crate::domain::{Domain, Member};
use crate::endpoint::{Endpoint, Resource};
use crate::errno::{Errno, Result};
use crate::info::{RX_FLAGS, TX_FLAGS, capabilities};
use crate::sys::*;
use crate::{address_vector, completion_queue, counter};

pub type Fid = Object<fid_ep, Member>;

/// # Safety
/// It must be an open endpoint.
unsafe fn with<T>(endpoint: *mut fid, work: impl FnOnce(&mut Endpoint) -> T) -> Result<T> {
    // SAFETY: passed on to the caller.
    let Member { domain, key } = unsafe { Fid::inner(endpoint)? };
    Ok(domain.control(|state| work(&mut state.endpoints[*key])))
}

/// # Safety
/// `to` must be one of this provider's open objects.
unsafe fn bind(endpoint: &Member, to: *mut fid, flags: u64) -> Result<c_int> {
    // SAFETY: passed on to the caller; the class says what the object is.
    let (kind, member) = unsafe {
        match to.as_ref().ok_or(Errno::INVAL)?.fclass as u32 {
            FI_CLASS_AV => (Resource::AddressVector, address_vector::Fid::inner(to)?),
            FI_CLASS_CQ => (Resource::Queue, completion_queue::Fid::inner(to)?),
            FI_CLASS_CNTR => (Resource::Counter, counter::Fid::inner(to)?),
            FI_CLASS_EQ => return Ok(0),
            _ => return Err(Errno::INVAL),
        }
    };
    Errno::DOMAIN.unless(Arc::ptr_eq(&member.domain, &endpoint.domain))?;
    endpoint.domain.control(|state| state.bind(endpoint.key, (kind, member.key), flags))?;
    Ok(0)
}

/// Gets or sets the default flags of the side that `flags` names.
fn default_flags(endpoint: &mut Endpoint, flags: &mut u64, must_set: bool) -> Result<()> {
    let ways = FI_TRANSMIT | FI_RECV;
    let (side, known) = match *flags & ways {
        FI_TRANSMIT => (&mut endpoint.books.tx, TX_FLAGS),
        FI_RECV => (&mut endpoint.books.rx, RX_FLAGS),
        _ => return Err(Errno::INVAL),
    };
    if must_set {
        Errno::BADFLAGS.unless(*flags & !(ways | known) == 0)?;
        side.flags = *flags & known;
    } else {
        *flags = side.flags;
    }
    Ok(())
}

/// The only option is `FI_OPT_MIN_MULTI_RECV`.
fn check_option(level: c_int, name: c_int) -> Result<()> {
    Errno::NOPROTOOPT
        .unless((level as u32, name as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV))
}

static FID: fi_ops = fi_ops {
    close: call!(|endpoint| Fid::close(endpoint, |Member { domain, key }| {
        domain.close_endpoint(*key);
        Ok(())
    })),
    bind: call!(|endpoint, to, flags| bind(Fid::inner(endpoint)?, to, flags)),
    control: call!(|endpoint, command, argument| {
        let Member { domain, key } = Fid::inner(endpoint)?;
        match command as u32 {
            FI_ENABLE => domain.control(|state| state.enable(*key))?,
            command @ (FI_GETOPSFLAG | FI_SETOPSFLAG) => {
                let flags = argument.cast::<u64>().as_mut().ok_or(Errno::INVAL)?;
                with(endpoint, |it| default_flags(it, flags, command == FI_SETOPSFLAG))??;
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(0)
    }),
    ..PLAIN
};

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: call!(|endpoint, context| enter(endpoint.cast(), |it| it.cancel(context.addr()))),
    getopt: call!(|endpoint, level, name, value, room| {
        check_option(level, name)?;
        let least_room = with(endpoint, |it| it.books.multi.least_room)?;
        copy_out(&least_room.to_ne_bytes(), value, room.as_mut().ok_or(Errno::INVAL)?)
    }),
    setopt: call!(|endpoint, level, name, value, len| {
        check_option(level, name)?;
        Errno::INVAL.unless(!value.is_null() && len == size_of::<usize>())?;
        with(endpoint, |it| it.books.multi.least_room = value.cast::<usize>().read_unaligned())?;
        Ok(0)
    }),
    tx_ctx: Unsupported::CALL,
    rx_ctx: Unsupported::CALL,
    rx_size_left: Unsupported::CALL,
    tx_size_left: Unsupported::CALL,
    ..zeroed()
};

static CONNECTIONS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    getname: call!(|endpoint, name, room| {
        let address = with(endpoint, |it| it.engine().address())?;
        copy_out(&address.to_bytes(), name, room.as_mut().ok_or(Errno::INVAL)?)
    }),
    setname: Unsupported::CALL,
    getpeer: Unsupported::CALL,
    connect: Unsupported::CALL,
    listen: Unsupported::CALL,
    accept: Unsupported::CALL,
    reject: Unsupported::CALL,
    shutdown: Unsupported::CALL,
    join: Unsupported::CALL,
    ..zeroed()
};

/// # Safety
/// As fi_endpoint(3) says.
pub unsafe fn open(
    domain: &Arc<Domain>,
    info: &fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> Result<c_int> {
    // SAFETY: the caller vouches for the attributes.
    let (kind, tx, rx) = unsafe {
        (
            info.ep_attr.as_ref().map_or(FI_EP_RDM, |it| it.type_),
            info.tx_attr.as_ref().map_or(0, |it| it.op_flags),
            info.rx_attr.as_ref().map_or(0, |it| it.op_flags),
        )
    };
    let caps = capabilities(info.caps).filter(|_| kind == FI_EP_RDM).ok_or(Errno::INVAL)?;
    Errno::BADFLAGS.unless(tx & !TX_FLAGS == 0 && rx & !RX_FLAGS == 0)?;
    let inner =
        byway::Endpoint::open(&domain.config).map_err(|error| Errno::IO.explained(error))?;
    let member = domain.admit(|state| state.endpoints.insert(Endpoint::new(inner, caps, [tx, rx])));
    let face = fid_ep {
        fid: header(FI_CLASS_EP, &FID, context),
        ops: table(&OPS),
        cm: table(&CONNECTIONS),
        msg: table(&message::UNTAGGED),
        tagged: table(&message::TAGGED),
        rma: table(&rma::OPS),
        atomic: table(&atomic::OPS),
        collective: table(&COLLECTIVES),
        ..zeroed()
    };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, member, out) }
}

static COLLECTIVES: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Unsupported::CALL,
    broadcast: Unsupported::CALL,
    alltoall: Unsupported::CALL,
    allreduce: Unsupported::CALL,
    allgather: Unsupported::CALL,
    reduce_scatter: Unsupported::CALL,
    reduce: Unsupported::CALL,
    scatter: Unsupported::CALL,
    gather: Unsupported::CALL,
    msg: Unsupported::CALL,
    ..zeroed()
};
