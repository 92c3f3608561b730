//! Shared and exclusive locks on a window, which its owner's engine grants in order of arrival.
//!
//! A claim ends with an unlock, or with its peer's last attachment, and so also with its death.

use std::collections::VecDeque;

use super::Owner;
use crate::channel::Base;
use crate::types::{KeyId, MAX_OUTSTANDING, OpId, Peer, Violation};
use crate::wire::Body;

/// Whom a lock on a window keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockKind {
    /// Exclusive holders.
    Shared,
    /// All other holders.
    Exclusive,
    /// Exclusive holders, as `Shared` does, but it goes ahead of those that only wait. Those who hold shared locks on
    /// other windows can thus take more in any order, and never wait for each other.
    SharedAhead,
}

pub struct Claim {
    pub peer: Peer,
    key: KeyId,
    /// The origin's operation that asked for it, which also names it.
    pub op: OpId,
    kind: LockKind,
    pub is_granted: bool,
}

/// The granted claims, and behind them those that wait.
pub type Claims = VecDeque<Claim>;

impl Owner {
    pub(super) fn hear_lock(
        &mut self,
        base: &mut Base,
        (peer, op): (Peer, OpId),
        key: KeyId,
        kind: LockKind,
    ) -> Result<(), Violation> {
        // The peer may have asked before it heard that its attach was refused.
        let is_revoked = !self.attached_by(peer, key).is_ok_and(|it| it.in_force.is_some());
        match self.window_of(key).map(|window| &mut window.claims) {
            Some(claims) if claims.len() >= 16 * MAX_OUTSTANDING => {
                return Err(Violation("too many requests for a lock"));
            }
            Some(claims) if !is_revoked => {
                let is_exclusive = claims.front().is_some_and(|it| it.kind == LockKind::Exclusive);
                let (at, kind) = match kind {
                    LockKind::SharedAhead => (is_exclusive.into(), LockKind::Shared),
                    _ => (claims.len(), kind),
                };
                claims.insert(at, Claim { peer, key, op, kind, is_granted: false });
            }
            // The peer has been told of the revocation or the refusal, and will know what this answer means.
            _ => base.channels.post(peer, Body::Reply { op }),
        }
        self.drop_claims(base, key, |_| false);
        Ok(())
    }

    /// Ends the claims by `key` that `is_over` picks, and grants those that then can be. Every
    /// claim is answered once, whether it is granted or not.
    pub(super) fn drop_claims(
        &mut self,
        base: &mut Base,
        key: KeyId,
        is_over: impl Fn(&Claim) -> bool,
    ) {
        let Some(window) = self.window_of(key) else { return };
        let mut answer = |claim: &mut Claim| {
            if !std::mem::replace(&mut claim.is_granted, true) {
                base.channels.post(claim.peer, Body::Reply { op: claim.op });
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
