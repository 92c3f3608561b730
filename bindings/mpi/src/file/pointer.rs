//! The file pointer that ranks share. It is a word in a window of the first rank's, which need make no call.

use std::sync::OnceLock;

use byway::{Atomics, Op, Peer, RemoteWindow, Rights, Window};

use crate::error::Result;
use crate::library::Library;

pub enum SharedPointer {
    Own(Window<Vec<i64>>),
    /// The window is attached when it is first needed, which in most programs is never.
    Remote {
        owner: Peer,
        key: u64,
        window: OnceLock<RemoteWindow>,
    },
}

impl SharedPointer {
    /// It comes with the key that the other ranks need.
    pub fn new(library: Library, position: i64) -> Result<(Self, u64)> {
        let window = library.endpoint().window_from(vec![position], Atomics::default())?;
        let key = window.key(.., Rights::ATOMIC)?.id();
        Ok((Self::Own(window), key))
    }

    /// Changes it in one step, and gives what it was.
    pub fn fetch(&self, library: Library, op: Op<i64>, operand: i64) -> Result<i64> {
        let endpoint = library.endpoint();
        Ok(match self {
            Self::Own(window) => window.fetch_op(0, op, operand)?,
            Self::Remote { owner, key, window } => {
                let window = match window.get() {
                    Some(window) => window,
                    None => {
                        endpoint.attach_by_id(*owner, *key).map(|it| window.get_or_init(|| it))?
                    }
                };
                endpoint.fetch_op(window, 0, op, operand)?
            }
        })
    }
}
