//! A collective with its arrays, which the engine can run any number of times.

mod arrays;
mod function;
mod reduction;

use std::sync::Arc;

use byway_pml::{CollectiveKind, Loan, Mode, Parts, Started};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};

use self::arrays::Arrays;
pub use self::function::Combinations;
use self::function::Function;
pub use self::reduction::How;
use crate::array::{Sweeper, sweep};
use crate::error::{misuse, translate};
use crate::link::{Link, rank_of};
use crate::number::element_type;
use crate::request::{Deadline, Request, Timeout, enter, keeping};

/// An argument that may be `None`.
pub type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A collective's arguments, as Python gave them.
pub struct Call<'a, 'py> {
    pub kind: CollectiveKind,
    pub root: i64,
    pub how: Option<How<'py>>,
    pub data: Argument<'a, 'py>,
    pub out: Argument<'a, 'py>,
    /// The counts of `data`'s parts.
    pub sent: Argument<'a, 'py>,
    /// The counts of `out`'s parts.
    pub received: Argument<'a, 'py>,
    pub stream: Argument<'a, 'py>,
    pub timeout: Option<Timeout>,
}

impl<'a, 'py> Call<'a, 'py> {
    pub fn of(kind: CollectiveKind) -> Self {
        let (root, how, data, out, sent, received, stream, timeout) = Default::default();
        Self { kind, root, how, data, out, sent, received, stream, timeout }
    }

    pub fn on(kind: CollectiveKind, data: &'a Bound<'py, PyAny>) -> Self {
        Self { data: Some(data), ..Self::of(kind) }
    }

    pub fn combining(kind: CollectiveKind, data: &'a Bound<'py, PyAny>, how: How<'py>) -> Self {
        Self { how: Some(how), ..Self::on(kind, data) }
    }
}

/// A collective that has been prepared, with its arrays. Each `start` runs it on what they hold then.
#[pyclass(frozen, module = "byway")]
pub struct Collective {
    group: byway::Group,
    plan: byway_pml::Collective,
    /// A run has a reference for as long as it may touch them.
    arrays: Arc<Arrays>,
    function: Option<Function>,
    timeout: Option<Timeout>,
    link: Arc<Link>,
    _sweeper: Sweeper,
}

impl Collective {
    pub fn new(
        py: Python<'_>,
        link: &Arc<Link>,
        group: &byway::Group,
        call: Call<'_, '_>,
    ) -> PyResult<Self> {
        // It releases the arrays if they are refused.
        let _sweeper = Sweeper;
        let mut plan = byway_pml::Collective::new(call.kind);
        plan.root = rank_of(call.root)?;
        group.peer(plan.root).map_err(translate)?;
        let arrays = Arrays::of(py, &call, group, plan.root == group.rank())?;
        let (dtype, mut function) = (arrays.dtype(), None);
        plan.combiner = call.how.as_ref().map(|how| how.combiner(dtype)).transpose()?;
        plan.element =
            plan.combiner.as_ref().map_or_else(|| element_type(dtype), |it| it.element());
        if let (Some(How::Function(callable)), Some(data)) = (&call.how, call.data) {
            function = Some(Function::new(callable, data, dtype)?);
        }
        // A complex number is summed as two elements.
        let scale = dtype.size / plan.element.size();
        (plan.sent, plan.received) = (parts(call.sent, scale)?, parts(call.received, scale)?);
        let (group, link, arrays) = (group.clone(), link.clone(), Arc::new(arrays));
        Ok(Self { group, plan, arrays, function, timeout: call.timeout, link, _sweeper })
    }
}

/// Reads counts. A number's part follows the part before it, and a range's lies where that says.
fn parts(counts: Argument<'_, '_>, scale: usize) -> PyResult<Parts> {
    let Some(counts) = counts else { return Ok(Parts::default()) };
    let mut end = 0_usize;
    let ranges = counts.try_iter()?.map(|count| {
        let count = count?;
        let natural = |number: isize| {
            let why =
                || format!("a count must be 0 or more, or a range with step 1; not {count:?}");
            usize::try_from(number).map(|it| it.saturating_mul(scale)).map_err(|_| misuse(why()))
        };
        let (start, len) = match count.cast::<PyRange>() {
            Ok(range) if range.step()? != 1 => (natural(-1)?, 0),
            Ok(range) => (natural(range.start()?)?, range.len()?.saturating_mul(scale)),
            Err(_) => (end, natural(count.extract()?)?),
        };
        end = start.saturating_add(len);
        Ok(start..end)
    });
    ranges.collect::<PyResult<Vec<_>>>().map(Parts::from_ranges)
}

#[pymethods]
impl Collective {
    /// Starts a run, which counts as the group's next collective. The last one must have been waited for.
    fn start(&self, py: Python<'_>) -> PyResult<Request> {
        self._start(py, false)
    }

    /// The same. A run that `is_blocking` is waited for at once, so the progress thread is left asleep.
    pub fn _start(&self, py: Python<'_>, is_blocking: bool) -> PyResult<Request> {
        let arrays = self.arrays.clone();
        if Arc::strong_count(&arrays) > 2 {
            return Err(misuse(
                "the collective's last run must be waited for before it starts again",
            ));
        }
        let (link, group, plan) = (&self.link, &self.group, &self.plan);
        link.check_origin()?;
        let (buffers, copy) = arrays.buffers(py).inspect_err(|_| {
            let _forked = link.worker().with(|core| core.refuse_collective(group));
        })?;
        let deadline = Deadline::after(self.timeout);
        let loan = deadline.loan(Loan::Firm);
        // SAFETY: the request keeps the arrays and the copy.
        let started = enter(py, link, arrays.cost(), move |core| unsafe {
            if is_blocking {
                return core.run_collective(group, plan, &buffers, loan);
            }
            core.collective(group, plan, buffers, (Mode::NonBlocking, loan)).map(Started::Pending)
        })?;
        let (gpu, finish) = (arrays.gpu(), keeping((arrays, copy)));
        let mut request = Request::of(link, (started, None), deadline, finish).on(gpu);
        if let (Some(function), Started::Pending(id)) = (&self.function, started) {
            request = request.failing_by(function.serve(py, link, id)?);
        }
        sweep(py);
        Ok(request)
    }

    fn __repr__(&self) -> String {
        format!("<byway.Collective: {:?}>", self.plan.kind)
    }
}
