//! Type signatures: the predefined types that a datatype's packed bytes hold, in order.
//!
//! A signature repeats without end, so a datatype that is made of just one other shares that one's.

use std::sync::Arc;

use super::element::Element;

#[derive(Clone)]
pub enum Signature {
    Basic(Element),
    Mixed(Arc<Mixture>),
}

pub struct Mixture {
    /// So many bytes of each. None is empty.
    fields: Vec<(usize, Signature)>,
    size: usize,
    /// The basic types in one turn.
    elements: usize,
    /// The pair type that this is, if it is one.
    pair: Option<Element>,
}

impl Signature {
    /// Adds `len` bytes of `next` to the fields of a struct, whose size does not overflow.
    pub fn append(fields: &mut Vec<(usize, Self)>, len: usize, next: &Self) {
        match fields.last_mut() {
            _ if len == 0 => {}
            Some((total, last)) if last.is(next) => *total += len,
            _ => fields.push((len, next.clone())),
        }
    }

    /// That of the fields that have been [appended](Self::append), if there are any.
    pub fn joined(mut fields: Vec<(usize, Self)>) -> Option<Self> {
        if fields.len() > 1 { Some(Self::mixed(fields, None)) } else { Some(fields.pop()?.1) }
    }

    pub fn of_pair(pair: Element, halves: [Element; 2]) -> Self {
        Self::mixed(halves.map(|it| (it.size, Self::Basic(it))).into(), Some(pair))
    }

    fn mixed(fields: Vec<(usize, Self)>, pair: Option<Element>) -> Self {
        let size = fields.iter().map(|it| it.0).sum();
        let elements = fields.iter().map(|(len, it)| it.elements_in_turns(*len)).sum();
        Self::Mixed(Arc::new(Mixture { fields, size, elements, pair }))
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Basic(one), Self::Basic(other)) => one == other,
            (Self::Mixed(one), Self::Mixed(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    /// The one predefined type that it repeats, which may be a pair.
    pub fn element(&self) -> Option<Element> {
        match self {
            Self::Basic(element) => Some(*element),
            Self::Mixed(mixture) => mixture.pair,
        }
    }

    /// The basic types in the whole turns among its first `len` bytes.
    fn elements_in_turns(&self, len: usize) -> usize {
        match self {
            Self::Basic(element) => len / element.size,
            Self::Mixed(mixture) => len / mixture.size * mixture.elements,
        }
    }

    /// The basic types in its first `len` bytes, unless those end within one.
    pub fn elements_in(&self, len: usize) -> Option<usize> {
        let mut count = self.elements_in_turns(len);
        let mixture = match self {
            Self::Basic(element) => return len.is_multiple_of(element.size).then_some(count),
            Self::Mixed(mixture) => mixture,
        };
        let mut left = len % mixture.size;
        for (len, field) in &mixture.fields {
            if left == 0 {
                break;
            }
            count += field.elements_in(left.min(*len))?;
            left = left.saturating_sub(*len);
        }
        Some(count)
    }

    /// The bytes in its first `count` basic types, unless that overflows.
    pub fn len_of(&self, count: usize) -> Option<usize> {
        let mixture = match self {
            Self::Basic(element) => return count.checked_mul(element.size),
            Self::Mixed(mixture) => mixture,
        };
        let mut len = (count / mixture.elements).checked_mul(mixture.size)?;
        let mut left = count % mixture.elements;
        for (field_len, field) in &mixture.fields {
            if left == 0 {
                break;
            }
            let taken = left.min(field.elements_in_turns(*field_len));
            (len, left) = (len.checked_add(field.len_of(taken)?)?, left - taken);
        }
        Some(len)
    }

    /// The sum of `weigh` over the basic types in `len` bytes, which are whole turns. None weighs more than its size.
    pub fn weight(&self, len: usize, weigh: fn(Element) -> usize) -> usize {
        match self {
            Self::Basic(element) => len / element.size * weigh(*element),
            Self::Mixed(mixture) => {
                let turn = mixture.fields.iter().map(|(len, field)| field.weight(*len, weigh));
                len / mixture.size * turn.sum::<usize>()
            }
        }
    }

    /// Shows `visit` each run of one basic type in `len` bytes, which are whole turns, and how many it has.
    pub fn for_each_run(&self, len: usize, visit: &mut dyn FnMut(Element, usize)) {
        match self {
            Self::Basic(element) => visit(*element, len / element.size),
            Self::Mixed(mixture) => (0..len / mixture.size)
                .flat_map(|_| &mixture.fields)
                .for_each(|(len, field)| field.for_each_run(*len, visit)),
        }
    }
}
