//! Starting requests, and waiting for or testing one, any, or all.
//!
//! A deadline ends the wait and not the requests, which may be waited for again.

use crate::buffer::{source_of, target_of};
use crate::request::Recipe;
use crate::transport::Core;
use crate::{
    Buffer, BufferMut, Endpoint, Envelope, Error, Pattern, Request, Result, Scope, Status,
};

/// Which request of several is over, and how it ended.
type Picked = (usize, Result<Status>);

impl Endpoint {
    /// Runs `work`, and then waits for every operation that it started.
    ///
    /// The result is `work`'s, or else the first failure that no wait or test has taken. If `work`
    /// fails or panics, what has not begun to move data is cancelled, and the rest run to their end.
    /// At the deadline, all are abandoned. If that cuts none short, it is no failure. To learn which receives of a
    /// failed scope have their messages, wait for or test their requests in `work`.
    ///
    /// ```
    /// # use byway::{Config, Endpoint, Tag};
    /// # let endpoint = Endpoint::open(&Config::default())?;
    /// # let peer = endpoint.add_peer(&endpoint.address());
    /// let (outgoing, mut incoming) = (vec![7_u64; 100_000], vec![0_u64; 100_000]);
    /// endpoint.scope(|scope| {
    ///     scope.recv((peer, Tag(1)), &mut incoming)?;
    ///     scope.send((peer, Tag(1)), &outgoing)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(incoming, outgoing);
    /// # Ok::<(), byway::Error>(())
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let endpoint = byway::Endpoint::open(&byway::Config::default()).unwrap();
    /// endpoint.scope(|scope| {
    ///     let mut buffer = [0_u8; 8];
    ///     scope.recv(byway::Tag(1), &mut buffer).map(drop)
    /// });
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        Scope::run(&self.worker, work)
    }

    /// Starts to send a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_send<B: Buffer>(&self, to: impl Into<Envelope>, buffer: B) -> Request<'_, B> {
        self.prepare_send(to, buffer).begun()
    }

    /// Starts to receive into a buffer, which the request gives back.
    #[must_use = "dropping the request cancels the receive"]
    pub fn start_recv<B: BufferMut>(&self, from: impl Into<Pattern>, buffer: B) -> Request<'_, B> {
        self.prepare_recv(from, buffer).begun()
    }

    /// Describes a send, for [`Request::start`].
    #[inline]
    #[must_use = "nothing is sent until the request is started"]
    pub fn prepare_send<B: Buffer>(&self, to: impl Into<Envelope>, buffer: B) -> Request<'_, B> {
        Request::new(&self.worker, buffer, Some(Recipe::Send(to.into(), source_of)))
    }

    /// Describes a receive, for [`Request::start`].
    #[inline]
    #[must_use = "nothing is received until the request is started"]
    pub fn prepare_recv<B: BufferMut>(
        &self,
        from: impl Into<Pattern>,
        buffer: B,
    ) -> Request<'_, B> {
        Request::new(&self.worker, buffer, Some(Recipe::Receive(from.into(), target_of)))
    }

    /// Waits for a request, and gives its outcome.
    pub fn wait<B>(&self, request: &mut Request<'_, B>) -> Result<Status> {
        self.wait_all(std::slice::from_mut(request))?;
        request.outcome().unwrap_or(Err(Error::TimedOut))
    }

    /// A request's outcome, if it is over.
    pub fn test<B>(&self, request: &mut Request<'_, B>) -> Option<Result<Status>> {
        self.test_all(std::slice::from_mut(request))?.err().map(Err).or_else(|| request.outcome())
    }

    /// Waits for every request, and gives the first failure if there is one. Each request's own
    /// [`outcome`](Request::outcome) is there afterwards.
    pub fn wait_all<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Result<()> {
        self.check_own(requests)?;
        let mut next = 0;
        self.worker.wait(|core| are_over(requests, &mut next, core))?;
        report_all(requests)
    }

    /// As [`wait_all`](Self::wait_all), if every request is over.
    pub fn test_all<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Option<Result<()>> {
        if let Err(error) = self.check_own(requests) {
            return Some(Err(error));
        }
        let mut next = 0;
        let tested = self.worker.test(|core| are_over(requests, &mut next, core)).transpose()?;
        Some(tested.and_then(|()| report_all(requests)))
    }

    /// Waits for one request that no wait or test has reported yet, and gives its index and its
    /// outcome. It gives `None` when all have been reported.
    pub fn wait_any<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Result<Option<Picked>> {
        self.check_own(requests)?;
        if !requests.iter().any(Request::is_unreported) {
            return Ok(None);
        }
        // A long list is worth looking through only when something has happened.
        let mut seen = None;
        let picked = self.worker.wait(|core| {
            let is_news = seen.replace(core.activity()) != seen;
            is_news.then(|| pick(requests, core)).flatten()
        });
        picked.map(Some)
    }

    /// As [`wait_any`](Self::wait_any), but gives `None` if it would have to wait.
    pub fn test_any<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Result<Option<Picked>> {
        self.check_own(requests)?;
        self.worker.test(|core| pick(requests, core))
    }

    fn check_own<B>(&self, requests: &[Request<'_, B>]) -> Result<()> {
        let are_own = requests.iter().all(|request| request.belongs_to(&self.worker));
        are_own.then_some(()).ok_or(Error::Misuse("the request belongs to another endpoint"))
    }
}

/// Moves `next` past the requests that are over, and says whether that is all of them.
fn are_over<B>(requests: &mut [Request<'_, B>], next: &mut usize, core: &mut Core) -> Option<()> {
    while let Some(request) = requests.get_mut(*next) {
        request.update(core).then(|| *next += 1)?;
    }
    Some(())
}

fn report_all<B>(requests: &mut [Request<'_, B>]) -> Result<()> {
    let failures = requests.iter_mut().filter_map(|request| request.report()?.err());
    failures.reduce(|first, _| first).map_or(Ok(()), Err)
}

fn pick<B>(requests: &mut [Request<'_, B>], core: &mut Core) -> Option<Picked> {
    let is_fresh = |request: &mut Request<'_, B>| request.update(core) && request.is_unreported();
    let index = requests.iter_mut().position(is_fresh)?;
    Some((index, requests[index].report()?))
}
