//! fi_endpoint(3) and fi_cm(3): opening, binding, naming and closing an endpoint.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::{
    EndpointFid as Fid, address_vector, atomic, completion_queue, counter, enter, message, rma,
};
use crate::boundary::{Output, PLAIN, copy_out, header, table, zeroed};
use crate::domain::{Domain, Handle, Objects};
use crate::endpoint::Endpoint;
use crate::errno::{Errno, Result};
use crate::info::{RX_FLAGS, TX_FLAGS, capabilities};
use crate::sys::*;

fn with<T>(endpoint: &Handle, work: impl FnOnce(&mut Endpoint) -> T) -> T {
    endpoint.domain.control(|objects| work(&mut objects.endpoints[endpoint.key]))
}

fn bind(endpoint: &Handle, (class, to): (u32, &Handle), flags: u64) -> Result<c_int> {
    Errno::DOMAIN.unless(Arc::ptr_eq(&to.domain, &endpoint.domain))?;
    let (key, to) = (endpoint.key, to.key);
    endpoint.domain.control(|Objects { endpoints, completions, vectors, .. }| {
        let endpoint = &mut endpoints[key];
        match class {
            FI_CLASS_AV => endpoint.bind_vector(&vectors[to]).map(|()| vectors.bind(to, key)),
            FI_CLASS_CQ => {
                endpoint.bind_queue(to, flags).map(|()| completions.queues.bind(to, key))
            }
            _ => endpoint.bind_counter(to, flags).map(|()| completions.counters.bind(to, key)),
        }
    })?;
    Ok(0)
}

/// The only option is `FI_OPT_MIN_MULTI_RECV`.
fn check_option(level: c_int, name: c_int) -> Result<()> {
    Errno::NOPROTOOPT
        .unless((level as u32, name as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV))
}

static FID: fi_ops = fi_ops {
    close: call!(|endpoint| Fid::close(endpoint, |Handle { domain, key }| {
        domain.close_endpoint(*key);
        Ok(())
    })),
    bind: call!(|endpoint, to, flags| {
        let class = to.as_ref().ok_or(Errno::INVAL)?.fclass as u32;
        let to = match class {
            FI_CLASS_AV => address_vector::Fid::inner(to)?,
            FI_CLASS_CQ => completion_queue::Fid::inner(to)?,
            FI_CLASS_CNTR => counter::Fid::inner(to)?,
            FI_CLASS_EQ => return Ok(0),
            _ => return Err(Errno::INVAL),
        };
        bind(Fid::inner(endpoint)?, (class, to), flags)
    }),
    control: call!(|endpoint, command, argument| {
        let endpoint @ Handle { domain, key } = Fid::inner(endpoint)?;
        match command as u32 {
            FI_ENABLE => domain.control(|objects| objects.enable(*key))?,
            command @ (FI_GETOPSFLAG | FI_SETOPSFLAG) => {
                let flags = argument.cast::<u64>().as_mut().ok_or(Errno::INVAL)?;
                with(endpoint, |it| it.control_flags(flags, command == FI_SETOPSFLAG))?;
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(0)
    }),
    ..PLAIN
};

static OPS: fi_ops_ep = fi_ops_ep {
    cancel: call!(|endpoint, context| enter(endpoint.cast(), |it| it.cancel(context.addr()))),
    getopt: call!(|endpoint, level, name, value, room| {
        check_option(level, name)?;
        let min_room = with(Fid::inner(endpoint)?, |it| *it.min_multi_receive());
        copy_out(&min_room.to_ne_bytes(), value, room.as_mut().ok_or(Errno::INVAL)?)
    }),
    setopt: call!(|endpoint, level, name, value, len| {
        check_option(level, name)?;
        Errno::INVAL.unless(!value.is_null() && len == size_of::<usize>())?;
        let min_room = value.cast::<usize>().read_unaligned();
        with(Fid::inner(endpoint)?, |it| *it.min_multi_receive() = min_room);
        Ok(0)
    }),
    ..rest!(fi_ops_ep: tx_ctx, rx_ctx, rx_size_left, tx_size_left)
};

static CONNECTIONS: fi_ops_cm = fi_ops_cm {
    getname: call!(|endpoint, name, room| {
        let address = with(Fid::inner(endpoint)?, |it| it.with(|core| core.address()));
        copy_out(&address.to_bytes(), name, room.as_mut().ok_or(Errno::INVAL)?)
    }),
    ..rest!(fi_ops_cm: setname, getpeer, connect, listen, accept, reject, shutdown, join)
};

/// # Safety
/// As fi_endpoint(3) says.
pub unsafe fn open(
    domain: &Arc<Domain>,
    info: &fi_info,
    out: Output<fid_ep>,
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
        byway::Endpoint::open(domain.config()).map_err(|error| Errno::IO.explained(error))?;
    let handle =
        domain.insert(|objects| objects.endpoints.insert(Endpoint::new(inner, caps, [tx, rx])));
    let base = fid_ep {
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
    Ok(Fid::open(base, handle, out))
}

static COLLECTIVES: fi_ops_collective = rest!(fi_ops_collective:
    barrier, broadcast, alltoall, allreduce, allgather, reduce_scatter, reduce, scatter, gather, msg
);
