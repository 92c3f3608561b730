//! Finding the link of a queue pair, which a completion or an event names by its number.
//!
//! Devices give out numbers in runs, so the low bits seldom collide, and a table of guesses by
//! those bits saves nearly every hash. A guess is checked against its link, so it may be stale.

use byway_verbs::{Provider, QpNumber};
use foldhash::HashMap;
use slab::Slab;

use super::connection::Connection;
use crate::Link;

const GUESSES: usize = 256;

pub(super) struct Numbers {
    pub(super) links: HashMap<QpNumber, Link>,
    guesses: [Link; GUESSES],
}

impl Numbers {
    pub(super) fn new() -> Self {
        Self { links: HashMap::default(), guesses: [Link(0); GUESSES] }
    }

    #[inline(always)]
    pub(super) fn find<'a, P: Provider>(
        &mut self,
        links: &'a mut Slab<Connection<P>>,
        number: QpNumber,
    ) -> Option<(Link, &'a mut Connection<P>)> {
        let guess = self.guesses[number.0 as usize % GUESSES];
        if links.get(guess.0 as usize).is_some_and(|it| it.number == number) {
            return Some((guess, &mut links[guess.0 as usize]));
        }
        let link = self.look_up(number)?;
        Some((link, &mut links[link.0 as usize]))
    }

    #[cold]
    fn look_up(&mut self, number: QpNumber) -> Option<Link> {
        let link = *self.links.get(&number)?;
        self.guesses[number.0 as usize % GUESSES] = link;
        Some(link)
    }
}
