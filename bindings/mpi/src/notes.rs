//! The library's own messages between two members of a communicator. Each is a list of numbers, of any length.

use byway::{Envelope, Pattern, Target};
use byway_btl::Convertor;
use byway_pml::{Loan, Mode};

use crate::error::Result;
use crate::library::Library;
use crate::request::Active;
use crate::status::Status;
use crate::task;

/// Starts to send a note. That goes on if the result is dropped.
pub fn send(library: Library, envelope: Envelope, mut note: Vec<i64>) -> Active {
    Active::task(library, async move {
        let started = library.with(|core| {
            let data = Convertor::contiguous(note.as_mut_ptr().cast(), size_of_val(&*note));
            // SAFETY: the task owns the note, and runs until the send is complete.
            unsafe { core.send(envelope, data, Mode::NonBlocking, Loan::Firm) }
        })?;
        task::completion(library, started).await.map(|()| Status::EMPTY)
    })
}

/// Waits until notes have been sent, since the program may not call the library again for a long time.
pub fn finish(library: Library, sends: impl IntoIterator<Item = Active>) -> Result {
    sends.into_iter().try_for_each(|it| it.finish(library, None)?.result)
}

pub fn receive(library: Library, pattern: Pattern) -> Result<Vec<i64>> {
    let message = task::wait(library, |core| core.claim(pattern))??;
    let mut note = vec![0; message.status().len.div_ceil(size_of::<i64>())];
    let id = library.worker().with(|core| {
        let room = Target::from(note.as_mut_slice()).into_convertor();
        // SAFETY: the note is left alone until the receive is complete.
        unsafe { core.receive_claimed(message, room, Loan::Firm) }
    })?;
    task::finish(library, id)??;
    Ok(note)
}
