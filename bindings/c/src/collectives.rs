//! Collectives. Each call fills in one descriptor, which becomes the engine's call and its buffers.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use byway::{Group, Peer, Rank};
use byway_btl::Convertor;
use byway_pml::{Buffers, Collective, CollectiveKind, Loan, Mode, Parts, Started};

use crate::arguments::{Layout, Options, Out, Timeout, array, given};
use crate::buffer::{Buffer, Description};
use crate::constants::*;
use crate::endpoint::{Child, worker_of};
use crate::gpu::{Detector, Order, host_only};
use crate::groups::or_refuse;
use crate::ledger::{Core, Ledger};
use crate::reductions::{Combine, combiner, element_type};
use crate::requests::plain_status;
use crate::result::{Code, Result, guarded};

#[derive(Default)]
#[repr(C)]
pub struct Descriptor<'a> {
    pub size: usize,
    pub kind: c_int,
    pub root: u32,
    pub input: *const c_void,
    pub input_len: usize,
    pub input_layout: Option<&'a Layout>,
    pub input_counts: *const usize,
    pub input_displacements: *const usize,
    pub output: *mut c_void,
    pub output_len: usize,
    pub output_layout: Option<&'a Layout>,
    pub output_counts: *const usize,
    pub output_displacements: *const usize,
    pub r#type: c_int,
    pub op: c_int,
    pub element_size: usize,
    pub scalar: *const c_void,
    pub combine: Option<Combine>,
    pub context: *mut c_void,
    pub after: Order,
}

fn kind_of(kind: c_int) -> Result<CollectiveKind> {
    use CollectiveKind::*;
    Ok(match kind {
        BARRIER => Barrier,
        BROADCAST => Broadcast,
        GATHER => Gather,
        GATHERV => Gatherv,
        SCATTER => Scatter,
        SCATTERV => Scatterv,
        ALLGATHER => Allgather,
        ALLGATHERV => Allgatherv,
        ALLTOALL => Alltoall,
        ALLTOALLV => Alltoallv,
        REDUCE => Reduce,
        ALLREDUCE => Allreduce,
        REDUCE_SCATTER => ReduceScatter,
        REDUCE_SCATTERV => ReduceScatterv,
        SCAN => Scan,
        EXCLUSIVE_SCAN => ExclusiveScan,
        other => return Err(Code::invalid(format_args!("{other} is not a kind of collective"))),
    })
}

/// The fields of a descriptor that a call uses at one member. The others may hold anything.
struct Uses {
    input: bool,
    output: bool,
    input_counts: bool,
    output_counts: bool,
}

impl Uses {
    #[inline(always)]
    fn of(kind: CollectiveKind, is_root: bool, is_in_place: bool) -> Self {
        use CollectiveKind::*;
        let (gives, gets) = match kind {
            Barrier => (false, false),
            Gather | Gatherv | Reduce => (true, is_root),
            Scatter | Scatterv => (is_root, true),
            _ => (true, true),
        };
        Self {
            input: gives && !is_in_place,
            output: gets || gives && is_in_place,
            input_counts: gives && matches!(kind, Scatterv | ReduceScatterv)
                || kind == Alltoallv && !is_in_place,
            output_counts: gets && matches!(kind, Gatherv | Allgatherv | Alltoallv),
        }
    }
}

/// # Safety
/// Each array that is not null must have an entry for each member.
unsafe fn parts(
    group: &Child<Group>,
    (counts, displacements): (*const usize, *const usize),
    names: [&str; 2],
) -> Result<Parts> {
    let read = |entries, name| {
        // SAFETY: passed on to the caller. Nothing is read unless it is the host's.
        let entries = unsafe { array(entries, group.size() as usize, name) }?;
        host_only(&group.endpoint().gpus, std::ptr::from_ref(entries).cast_mut(), name)
            .map(|_| entries)
    };
    let counts = read(counts, names[0])?;
    if displacements.is_null() {
        return Ok(counts.into());
    }
    // MPI's users leave anything in the displacement of an empty part. An end that overflows fits no buffer.
    let range = |(&start, &count): (&usize, &usize)| match count {
        0 => 0..0,
        _ => start..start.saturating_add(count),
    };
    Ok(Parts::from_ranges(read(displacements, names[1])?.iter().zip(counts).map(range)))
}

/// A call as the engine takes it.
struct Call {
    collective: Collective,
    buffers: Buffers,
    /// What the convertors point to, unless both are contiguous and the host's.
    descriptions: Option<Arc<[Option<Description>; 2]>>,
}

impl Descriptor<'_> {
    /// # Safety
    /// Its pointers must keep the header's rules.
    #[inline(always)]
    unsafe fn translate(&self, group: &Child<Group>, output_name: &str) -> Result<Call> {
        let (kind, gpus) = (kind_of(self.kind)?, &group.endpoint().gpus);
        let mut collective = Collective::new(kind);
        collective.root = Rank(self.root);
        if kind.is_rooted() {
            group.peer(collective.root)?;
        }
        if kind.is_reduction() {
            let (element, own) = ((self.r#type, self.element_size), (self.combine, self.context));
            // SAFETY: passed on to the caller.
            collective.combiner =
                Some(unsafe { combiner(element, (self.op, self.scalar), own, gpus) }?);
        } else {
            collective.element = element_type(self.r#type, self.element_size)?;
        }

        let is_in_place = self.input.addr() == IN_PLACE || kind == CollectiveKind::Broadcast;
        let uses = Uses::of(kind, collective.root == group.rank(), is_in_place);
        if uses.input_counts {
            let arrays = (self.input_counts, self.input_displacements);
            // SAFETY: as above.
            collective.sent =
                unsafe { parts(group, arrays, ["input_counts", "input_displacements"]) }?;
        }
        if uses.output_counts {
            let arrays = (self.output_counts, self.output_displacements);
            // SAFETY: as above.
            collective.received =
                unsafe { parts(group, arrays, ["output_counts", "output_displacements"]) }?;
        }

        let [input, output] = self.buffers(&uses, gpus, output_name)?;
        let buffers =
            Buffers { input: (!is_in_place).then_some(input.convertor), output: output.convertor };
        let descriptions = [input.description, output.description];
        let is_described = descriptions.iter().any(Option::is_some);
        Ok(Call { collective, buffers, descriptions: is_described.then(|| descriptions.into()) })
    }

    /// The input and the output. One that is not used is empty.
    #[inline(always)]
    fn buffers(&self, uses: &Uses, gpus: &Detector, output_name: &str) -> Result<[Buffer; 2]> {
        let [mut input, mut output] =
            [(); 2].map(|()| Buffer { convertor: Convertor::EMPTY, description: None });
        if uses.input {
            let shape = (self.input_layout, self.after);
            input = Buffer::named((self.input, self.input_len), shape, gpus, "input")?;
        }
        if uses.output {
            if self.output.addr() == IN_PLACE {
                return Err(Code::invalid("only the input can be BYWAY_IN_PLACE"));
            }
            let (bytes, shape) =
                ((self.output.cast_const(), self.output_len), (self.output_layout, self.after));
            output = Buffer::named(bytes, shape, gpus, output_name)?.disjoint()?;
        }
        let is_filled = |buffer: &Buffer| buffer.convertor.remaining() > 0;
        if is_filled(&input) && is_filled(&output) && self.surely_overlap(uses) {
            return Err(Code::invalid(
                "the input and the output overlap; give BYWAY_IN_PLACE as the input instead",
            ));
        }
        Ok([input, output])
    }

    /// Buffers that have layouts or displacements may interleave, so little is known of those.
    #[inline(always)]
    fn surely_overlap(&self, uses: &Uses) -> bool {
        let (input, output) = (self.input.addr(), self.output.addr());
        if uses.input_counts && !self.input_displacements.is_null()
            || uses.output_counts && !self.output_displacements.is_null()
        {
            return false;
        }
        if self.input_layout.is_some() || self.output_layout.is_some() {
            return input == output;
        }
        input.wrapping_sub(output) < self.output_len || output.wrapping_sub(input) < self.input_len
    }
}

impl Call {
    /// # Safety
    /// The descriptor's pointers must keep the header's rules.
    #[inline(always)]
    unsafe fn read(group: &Child<Group>, collective: Options<Descriptor>) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { collective.required("collective")?.translate(group, "output") }
    }

    /// # Safety
    /// The buffers must be lent until this returns.
    #[inline(always)]
    unsafe fn run(&self, group: &Child<Group>, timeout: Timeout) -> Result {
        // SAFETY: passed on to the caller, and `self` keeps the descriptions.
        Ok(group.endpoint().timed(timeout, |timed| unsafe {
            worker_of(timed).collective(group, &self.collective, self.buffers, |_| ())
        })?)
    }

    /// Starts it, and gives its request.
    ///
    /// # Safety
    /// The buffers must be lent until the outcome has been taken.
    unsafe fn start(&self, core: &mut Core, ledger: &mut Ledger, group: &Group) -> Result<u64> {
        let terms = (Mode::NonBlocking, Loan::Firm);
        // SAFETY: passed on to the caller, and the ledger keeps the descriptions.
        let id = unsafe { core.collective(group, &self.collective, self.buffers, terms) }?;
        let kept = self.descriptions.clone().map(Description::Pair);
        Ok(ledger.add(Started::Pending(id), plain_status(Peer::from_bits(ANY_PEER), 0), kept))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_collective_run(
    group: Option<&Child<Group>>,
    collective: Options<Descriptor>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let group = given!(group);
        // SAFETY: the caller keeps the header's rules, and lends its buffers.
        unsafe { or_refuse(group, Call::read(group, collective))?.run(group, timeout) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_collective_start(
    group: Option<&Child<Group>>,
    collective: Options<Descriptor>,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let (request, group) = (request.map(|it| it.preset(NO_REQUEST)), given!(group));
        let request = or_refuse(group, request.ok_or_else(|| Code::null("request")))?;
        // SAFETY: the caller keeps the header's rules, and lends its buffers until it has taken the outcome.
        request.set(unsafe {
            let call = or_refuse(group, Call::read(group, collective))?;
            group.endpoint().enter(|core, ledger| call.start(core, ledger, group))?
        });
        Ok(())
    })
}

/// A call that can be started many times. It has a handle of its own to the group.
pub struct Prepared {
    group: Group,
    call: Call,
    /// The request of its latest start. It changes only inside the engine.
    latest: AtomicU64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_collective_prepare(
    group: Option<&Child<Group>>,
    collective: Options<Descriptor>,
    prepared: Option<Out<*mut Child<Prepared>>>,
) -> c_int {
    guarded(|| {
        let (prepared, group) = (given!(prepared).preset(null_mut()), given!(group));
        // SAFETY: the caller keeps the header's rules.
        let (call, latest) = (unsafe { Call::read(group, collective) }?, NO_REQUEST.into());
        prepared.set(group.endpoint().adopt(Prepared {
            group: Group::clone(group),
            call,
            latest,
        })?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_prepared_start(
    prepared: Option<&Child<Prepared>>,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let (request, prepared) = (request.map(|it| it.preset(NO_REQUEST)), given!(prepared));
        let Prepared { group, call, latest } = &**prepared;
        prepared.endpoint().enter(|core, ledger| {
            let request = match ledger.has(latest.load(Ordering::Relaxed)) {
                true => Err(Code::invalid(
                    "the outcome of the collective's last start has not been taken",
                )),
                false => request.ok_or_else(|| Code::null("request")),
            };
            let request = request.inspect_err(|_| core.refuse_collective(group))?;
            // SAFETY: the caller lends its buffers until it has taken the outcome.
            let handle = unsafe { call.start(core, ledger, group) }?;
            latest.store(handle, Ordering::Relaxed);
            request.set(handle);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_prepared_free(prepared: *mut Child<Prepared>) -> c_int {
    // SAFETY: the caller is done with it.
    guarded(|| unsafe { Child::free(prepared, |_| Ok(())) })
}

/// Runs a call of contiguous buffers, which hold `count` elements for one member or for each.
///
/// # Safety
/// The buffers must be lent until this returns.
unsafe fn run_short(
    group: Option<&Child<Group>>,
    (kind, root): (c_int, u32),
    (input, output): (*const c_void, *mut c_void),
    (count, r#type, op): (usize, c_int, c_int),
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let group = given!(group);
        let translate = || {
            if matches!(op, SCALED_SUM | OWN_ORDERED | OWN_COMMUTATIVE) {
                return Err(Code::invalid("this operation needs byway_collective_run"));
            }
            let widths = if matches!(op, MIN_LOC | MAX_LOC) { 2 } else { 1 };
            // A length that overflows is refused as that of no buffer.
            let part = count.saturating_mul(widths * element_type(r#type, 0)?.size());
            let whole = part.saturating_mul(group.size() as usize);
            let is_root = root == group.rank().0;
            let (input_len, output_len) = match kind {
                ALLTOALL => (whole, whole),
                ALLGATHER => (part, whole),
                GATHER if is_root => (part, whole),
                SCATTER if is_root && input.addr() == IN_PLACE => (0, whole),
                SCATTER => (whole, part),
                _ => (part, part),
            };
            let descriptor = Descriptor {
                kind,
                root,
                input,
                input_len,
                output,
                output_len,
                r#type,
                op,
                ..Descriptor::default()
            };
            // SAFETY: it has no pointers but those to the buffers.
            unsafe {
                descriptor.translate(group, if kind == BROADCAST { "data" } else { "output" })
            }
        };
        // SAFETY: passed on to the caller.
        unsafe { or_refuse(group, translate())?.run(group, timeout) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_barrier(group: Option<&Child<Group>>, timeout: Timeout) -> c_int {
    // SAFETY: there are no buffers.
    unsafe { run_short(group, (BARRIER, 0), (null(), null_mut()), (0, 0, 0), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_broadcast(
    group: Option<&Child<Group>>,
    root: u32,
    data: *mut c_void,
    len: usize,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its data.
    unsafe { run_short(group, (BROADCAST, root), (null(), data), (len, 0, 0), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_gather(
    group: Option<&Child<Group>>,
    root: u32,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    unsafe { run_short(group, (GATHER, root), (input, output), (len, 0, 0), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_scatter(
    group: Option<&Child<Group>>,
    root: u32,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    unsafe { run_short(group, (SCATTER, root), (input, output), (len, 0, 0), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_allgather(
    group: Option<&Child<Group>>,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    unsafe { run_short(group, (ALLGATHER, 0), (input, output), (len, 0, 0), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_alltoall(
    group: Option<&Child<Group>>,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    unsafe { run_short(group, (ALLTOALL, 0), (input, output), (len, 0, 0), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_reduce(
    group: Option<&Child<Group>>,
    root: u32,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: c_int,
    op: c_int,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    unsafe { run_short(group, (REDUCE, root), (input, output), (count, r#type, op), timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_allreduce(
    group: Option<&Child<Group>>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: c_int,
    op: c_int,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    unsafe { run_short(group, (ALLREDUCE, 0), (input, output), (count, r#type, op), timeout) }
}
