//! Waiting for and testing requests: one, any, or all.
//!
//! A deadline ends the wait and not the requests, which may be waited for again.

use byway_pml::Engine;

use super::{Request, State};
use crate::transport::AnyBtl;
use crate::{Endpoint, Error, Result, Status};

/// Which request of several is over, and how it ended.
type Picked = (usize, Result<Status>);

impl Endpoint {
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
        self.handle.wait(|engine| are_over(requests, &mut next, engine))?;
        report_all(requests)
    }

    /// As [`wait_all`](Self::wait_all), if every request is over.
    pub fn test_all<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Option<Result<()>> {
        if let Err(error) = self.check_own(requests) {
            return Some(Err(error));
        }
        let mut next = 0;
        let tested =
            self.handle.test(|engine| are_over(requests, &mut next, engine)).transpose()?;
        Some(tested.and_then(|()| report_all(requests)))
    }

    /// Waits for one request that no wait or test has reported yet, and gives its index and its
    /// outcome. It gives `None` when all have been reported.
    pub fn wait_any<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Result<Option<Picked>> {
        self.check_own(requests)?;
        if requests
            .iter()
            .all(|request| matches!(request.state, State::Reported(_) | State::Unstarted))
        {
            return Ok(None);
        }
        // A long list is worth looking through only when something has happened.
        let mut seen = None;
        let picked = self.handle.wait(|engine| {
            let is_news = seen.replace(engine.activity()) != seen;
            is_news.then(|| pick(requests, engine)).flatten()
        });
        picked.map(Some)
    }

    /// As [`wait_any`](Self::wait_any), but gives `None` if it would have to wait.
    pub fn test_any<'e, B>(&self, requests: &mut [Request<'e, B>]) -> Result<Option<Picked>> {
        self.check_own(requests)?;
        self.handle.test(|engine| pick(requests, engine))
    }

    fn check_own<B>(&self, requests: &[Request<'_, B>]) -> Result<()> {
        let are_own = requests.iter().all(|request| self.handle.is_same(&request.endpoint.handle));
        are_own.then_some(()).ok_or(Error::Misuse("the request belongs to another endpoint"))
    }
}

/// Moves `next` past the requests that are over, and says whether that is all of them.
fn are_over<B>(
    requests: &mut [Request<'_, B>],
    next: &mut usize,
    engine: &mut Engine<AnyBtl>,
) -> Option<()> {
    while let Some(request) = requests.get_mut(*next) {
        request.state.update(engine).then(|| *next += 1)?;
    }
    Some(())
}

fn report_all<B>(requests: &mut [Request<'_, B>]) -> Result<()> {
    let failures = requests.iter_mut().filter_map(|request| request.state.report()?.err());
    failures.reduce(|first, _| first).map_or(Ok(()), Err)
}

fn pick<B>(requests: &mut [Request<'_, B>], engine: &mut Engine<AnyBtl>) -> Option<Picked> {
    requests.iter_mut().enumerate().find_map(|(index, Request { state, .. })| {
        state.update(engine);
        matches!(state, State::Fresh(_)).then(|| state.report()).flatten().map(|it| (index, it))
    })
}
