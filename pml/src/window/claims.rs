//! Shared and exclusive locks on a window, which its owner's engine grants in order of arrival.
//!
//! A claim ends with an unlock, or with its peer's last attachment, and so also with its death.

use std::collections::VecDeque;

use super::KeyId;
use crate::connection::MAX_OUTSTANDING;
use crate::engine::{Incident, State};
use crate::error::Violation;
use crate::{Peer, RequestId};

/// Whom a lock on a window keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockKind {
    /// Exclusive holders.
    Shared,
    /// All other holders.
    Exclusive,
}

pub struct Claim {
    pub peer: Peer,
    key: KeyId,
    /// The origin's request for it, which also names it.
    request: RequestId,
    kind: LockKind,
    pub is_granted: bool,
}

/// The granted claims, and behind them those that wait.
pub type Claims = VecDeque<Claim>;

impl State {
    pub fn lock_requested(
        &mut self,
        peer: Peer,
        key: KeyId,
        request: RequestId,
        kind: LockKind,
    ) -> Result<(), Violation> {
        let is_revoked = self.windows.visited(peer, key)?.is_revoked;
        match self.windows.window_of(key).map(|window| &mut window.claims) {
            Some(claims) if claims.len() >= 16 * MAX_OUTSTANDING => {
                return Err(Violation("too many requests for a lock"));
            }
            Some(claims) if !is_revoked => {
                claims.push_back(Claim { peer, key, request, kind, is_granted: false });
            }
            // The peer has been told of the revocation, and will know what this answer means.
            _ => self.incidents.push(Incident::Answer(peer, request)),
        }
        self.drop_claims(key, |_| false);
        Ok(())
    }

    /// Releases a claim, or withdraws it. It may be gone already, with its attachment.
    pub fn unlock_requested(&mut self, peer: Peer, key: KeyId, request: RequestId) {
        self.drop_claims(key, |claim| (claim.peer, claim.request) == (peer, request));
    }

    /// Ends the claims by `key` that `is_over` picks, and grants those that then can be. Every
    /// claim is answered once, whether it is granted or not.
    pub(super) fn drop_claims(&mut self, key: KeyId, is_over: impl Fn(&Claim) -> bool) {
        let Some(window) = self.windows.window_of(key) else { return };
        let mut answer = |claim: &mut Claim| {
            if !std::mem::replace(&mut claim.is_granted, true) {
                self.incidents.push(Incident::Answer(claim.peer, claim.request));
            }
        };
        window.claims.retain_mut(|claim| {
            let is_over = claim.key == key && is_over(claim);
            is_over.then(|| answer(claim)).is_none()
        });
        let sharers = window.claims.iter().take_while(|it| it.kind == LockKind::Shared).count();
        window.claims.iter_mut().take(sharers.max(1)).for_each(answer);
    }
}
