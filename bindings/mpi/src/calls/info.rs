//! Info objects.

use std::ffi::{CStr, c_char, c_int};

use crate::abi::*;
use crate::arguments::{InOut, Out, TextOut, Unused, from_c};
use crate::error::{Result, fail, require};
use crate::handle::{Ref, publish};
use crate::info::Info;

/// MPICH's `MPI_MAX_INFO_KEY`. The standard's is one more, for the null.
const LONGEST_KEY: usize = 255;

pub struct Key<'a>(&'a [u8]);

from_c! {
    [] Key<'_>, from *const c_char: |it, _| {
        require!(!it.is_null(), MPI_ERR_INFO_KEY, "the key is null");
        // SAFETY: the program has lent a string.
        let key = unsafe { CStr::from_ptr(it) }.to_bytes();
        let (len, class) = (key.len(), MPI_ERR_INFO_KEY);
        require!((1..=LONGEST_KEY).contains(&len), class, "a key has 1 to {LONGEST_KEY} bytes, not {len}");
        Ok(Self(key))
    };
}

pub fn info_create(info: Out<MPI_Info>) -> Result {
    info.give(publish(Info::default())?)
}

pub fn info_create_env(_argc: Unused, _argv: Unused, info: Out<MPI_Info>) -> Result {
    info.give(publish(Info::environment())?)
}

pub fn info_dup(info: Ref<Info>, copy: Out<MPI_Info>) -> Result {
    copy.give(publish(Info::clone(&info))?)
}

pub fn info_free(info: InOut<MPI_Info>) -> Result {
    Ref::<Info>::named(info.get(), &"info")?.take_back()?;
    info.set(MPI_INFO_NULL);
    Ok(())
}

pub fn info_set(info: Ref<Info>, key: Key, value: &CStr) -> Result {
    let (len, most) = (value.count_bytes(), MPI_MAX_INFO_VAL as usize);
    require!(len <= most, MPI_ERR_INFO_VALUE, "a value has at most {most} bytes, not {len}");
    info.set(key.0, value.to_bytes());
    Ok(())
}

pub fn info_delete(info: Ref<Info>, Key(key): Key) -> Result {
    require!(info.remove(key), MPI_ERR_INFO_NOKEY, "there is no key \"{}\"", key.escape_ascii());
    Ok(())
}

/// Sets `flag` to whether a key is there, and gives any value to `report`.
fn look_up(info: &Info, key: Key, flag: Out<c_int>, report: impl Fn(&[u8]) -> Result) -> Result {
    let value = info.bytes(key.0);
    flag.set(value.is_some());
    value.map_or(Ok(()), |it| report(&it))
}

pub fn info_get(info: Ref<Info>, key: Key, len: c_int, to: TextOut, flag: Out<c_int>) -> Result {
    require!(len >= 0, MPI_ERR_ARG, "`valuelen` is {len}, which is negative");
    look_up(&info, key, flag, |value| to.write_text(value, len as usize + 1).map(drop))
}

pub fn info_get_string(
    info: Ref<Info>,
    key: Key,
    len: InOut<c_int>,
    to: TextOut,
    flag: Out<c_int>,
) -> Result {
    let room = len.get();
    require!(room >= 0, MPI_ERR_ARG, "`buflen` is {room}, which is negative");
    look_up(&info, key, flag, |value| {
        len.set(value.len() as c_int + 1);
        to.write_text(value, room as usize).map(drop)
    })
}

pub fn info_get_valuelen(info: Ref<Info>, key: Key, len: Out<c_int>, flag: Out<c_int>) -> Result {
    look_up(&info, key, flag, |value| len.give(value.len() as c_int))
}

pub fn info_get_nkeys(info: Ref<Info>, count: Out<c_int>) -> Result {
    count.give(info.count() as c_int)
}

pub fn info_get_nthkey(info: Ref<Info>, n: c_int, to: TextOut) -> Result {
    let Some(key) = info.key(n as usize) else {
        fail!(MPI_ERR_ARG, "there is no key number {n} among {}", info.count())
    };
    to.write_text(key, LONGEST_KEY + 1).map(drop)
}
