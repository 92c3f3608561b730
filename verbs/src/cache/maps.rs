//! The process's mappings, as `/proc` tells of them. Other threads may change them at any moment.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use linux_raw_sys::general::{procmap_query, procmap_query_flags};
use rustix::io::Errno;
use rustix::ioctl::opcode;

use super::userfaultfd::ioctl;

/// `self` shows nothing once the first thread has ended.
const PATH: &str = "/proc/thread-self/maps";
const PROCMAP_QUERY: u32 = opcode::read_write::<procmap_query>(b'f', 17) as _;

/// What Linux calls a VMA.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Mapping {
    pub pages: Range<usize>,
    pub is_private_anonymous: bool,
}

pub(super) fn open(path: &str) -> io::Result<File> {
    byway_process::descriptor(|| File::open(path))
}

/// Every mapping, in order.
pub(super) fn all() -> io::Result<impl Iterator<Item = Mapping>> {
    open(PATH).map(listed)
}

/// The mappings that have these pages, in order. It fails if any page has none.
pub(super) fn covering(pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let file = open(PATH)?;
    match gather(pages, |address| query(&file, address)) {
        // Before Linux 6.11 the whole list must be read, up to the last of the pages.
        Err(cause) if Errno::from_io_error(&cause) == Some(Errno::NOTTY) => scan(&file, pages),
        outcome => outcome,
    }
}

fn gather(
    pages: &Range<usize>,
    mut at: impl FnMut(usize) -> io::Result<Mapping>,
) -> io::Result<Vec<Mapping>> {
    let (mut mappings, mut address) = (Vec::new(), pages.start);
    while address < pages.end {
        let mapping = at(address)?;
        address = mapping.pages.end;
        mappings.push(mapping);
    }
    Ok(mappings)
}

fn query(file: &File, address: usize) -> io::Result<Mapping> {
    // SAFETY: it is plain numbers.
    let mut query: procmap_query = unsafe { std::mem::zeroed() };
    (query.size, query.query_addr) = (size_of::<procmap_query>() as u64, address as u64);
    // SAFETY: the argument is the request's, and names no buffer.
    unsafe { ioctl(file, PROCMAP_QUERY, &mut query) }?;
    let is_shared = query.vma_flags & procmap_query_flags::PROCMAP_QUERY_VMA_SHARED as u64 != 0;
    Ok(Mapping {
        pages: query.vma_start as usize..query.vma_end as usize,
        is_private_anonymous: !is_shared && query.inode == 0,
    })
}

fn listed(list: impl io::Read) -> impl Iterator<Item = Mapping> {
    BufReader::new(list).split(b'\n').map_while(Result::ok).filter_map(|line| parse(&line))
}

fn scan(list: impl io::Read, pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let mut mappings = listed(list);
    gather(pages, |address| {
        let next = mappings.find(|mapping| mapping.pages.end > address);
        next.filter(|mapping| mapping.pages.start <= address).ok_or(Errno::NOENT.into())
    })
}

/// A line is `START-END RIGHTS OFFSET DEVICE INODE PATH`, and only the path may not be text.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
    let is_private_anonymous = fields.next()?.ends_with(b"p") && fields.nth(2)? == b"0";
    Some(Mapping { pages: start?..end?, is_private_anonymous })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &[u8] = b"\
        1000-3000 rw-p 00000000 fe:00 77      /a \xff file\n\
        3000-5000 rw-p 00000000 00:00 0       [heap]\n\
        5000-6000 r--p 00000000 00:00 0 \n\
        6000-7000 rw-s 00000000 00:01 0       /SYSV00000000 (deleted)\n\
        8000-9000 rw-p 00000000 00:00 0 \n";

    #[test]
    fn the_list_gives_each_mapping_of_a_range_with_its_kind() {
        let expected = [(1, 3, false), (3, 5, true), (5, 6, true), (6, 7, false)].map(
            |(start, end, is_private_anonymous)| Mapping {
                pages: start << 12..end << 12,
                is_private_anonymous,
            },
        );
        assert_eq!(scan(LIST, &(0x2000..0x7000)).unwrap(), expected);
        assert!(scan(LIST, &(0x6000..0x9000)).is_err());
    }
}
