//! Windows and their keys, at their owner.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use byway::{Atomics, Placement, Rights};
use foldhash::HashMap;

use crate::arguments::{Options, Out, Timeout, allocate, check_flags, extent, given};
use crate::constants::*;
use crate::endpoint::{Child, Endpoint};
use crate::gpu::{Detector, Order, adopt};
use crate::result::{Code, Result, guarded};

#[derive(Default)]
#[repr(C)]
pub struct WindowOptions {
    pub size: usize,
    pub flags: u64,
    pub numa_node: u64,
    pub after: Order,
}

impl WindowOptions {
    fn atomics(&self) -> Atomics {
        if self.flags & NIC_ATOMICS == 0 { Atomics::Lock } else { Atomics::Nic }
    }

    fn placement(&self) -> Result<Placement> {
        let mut place = Placement::default();
        if self.flags & HUGE_PAGES != 0 {
            place = place.huge_pages();
        }
        if self.flags & ON_NODE != 0 {
            let unknown =
                |_| Code::invalid(format_args!("there is no NUMA node {}", self.numa_node));
            place = place.on_node(self.numa_node.try_into().map_err(unknown)?);
        }
        Ok(place)
    }
}

#[repr(C)]
pub struct Key {
    pub bytes: *const c_void,
    pub len: usize,
    pub id: u64,
}

pub struct Window {
    pub window: byway::Window,
    data: *mut u8,
    /// The keys that have not been revoked, by their ids. C has pointers to their bytes.
    keys: Mutex<HashMap<u64, byway::Key>>,
}

impl Window {
    fn adopt(endpoint: &Endpoint, window: byway::Window) -> Result<*mut Child<Self>> {
        let data = match window.gpu_buffer() {
            Some(buffer) => std::ptr::with_exposed_provenance_mut(buffer.address() as usize),
            None => window.source(0, window.size())?.convertor().address().unwrap_or(null_mut()),
        };
        endpoint.adopt(Self { window, data, keys: Mutex::default() })
    }

    /// A forked child must not call this, since the lock may have been held at the fork.
    fn keys(&self) -> MutexGuard<'_, HashMap<u64, byway::Key>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_allocate(
    endpoint: Option<&Endpoint>,
    len: usize,
    options: Options<WindowOptions>,
    window: Option<Out<*mut Child<Window>>>,
) -> c_int {
    guarded(|| {
        let (window, endpoint) = (given!(window).preset(null_mut()), given!(endpoint));
        let options = options.read()?;
        check_flags(options.flags, HUGE_PAGES | ON_NODE | NIC_ATOMICS)?;
        let made = endpoint.window_with(len, options.placement()?, options.atomics())?;
        Window::adopt(endpoint, made).map(|made| window.set(made))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_over(
    endpoint: Option<&Endpoint>,
    memory: *mut c_void,
    len: usize,
    options: Options<WindowOptions>,
    window: Option<Out<*mut Child<Window>>>,
) -> c_int {
    guarded(|| {
        let (window, endpoint) = (given!(window).preset(null_mut()), given!(endpoint));
        let (memory, options) = (extent(memory.cast::<u8>(), len, "memory")?, options.read()?);
        check_flags(options.flags, NIC_ATOMICS | ON_GPU)?;
        endpoint.check_origin()?;
        let is_on_gpu =
            options.flags & ON_GPU != 0 && len > 0 || Detector::always().is_on_gpu(memory);
        if is_on_gpu && options.flags & NIC_ATOMICS != 0 {
            return Err(Code::invalid("BYWAY_NIC_ATOMICS does not apply to GPU memory"));
        }
        // SAFETY: the caller keeps the memory until the window is freed, which revokes its keys first.
        let made = unsafe {
            match is_on_gpu {
                true => endpoint.gpu_window(adopt(memory, options.after, "memory")?),
                false => endpoint.window_over(memory, options.atomics()),
            }
        }?;
        Window::adopt(endpoint, made).map(|made| window.set(made))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_free(window: *mut Child<Window>, timeout: Timeout) -> c_int {
    let revoke = |it: &Child<Window>| {
        Ok(it.endpoint().timed(timeout, |timed| timed.revoke_all(&it.window))?)
    };
    // SAFETY: the caller is done with the window.
    guarded(|| unsafe { Child::free(window, revoke) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_users(
    window: Option<&Child<Window>>,
    peers: Option<Out<*mut u64>>,
    count: Option<Out<usize>>,
) -> c_int {
    guarded(|| {
        let (peers, count) = (given!(peers).preset(null_mut()), given!(count).preset(0));
        let users = given!(window).window.users()?;
        let list = allocate(users.len() * size_of::<u64>())?.cast::<u64>();
        // SAFETY: the list has room for them all.
        users.iter().enumerate().for_each(|(n, it)| unsafe { list.add(n).write(it.to_bits()) });
        peers.set(list);
        count.set(users.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_data(window: Option<&Child<Window>>) -> *mut c_void {
    window.map_or(null_mut(), |window| window.data.cast())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_len(window: Option<&Child<Window>>) -> usize {
    window.map_or(0, |window| window.window.size())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_window_key(
    window: Option<&Child<Window>>,
    offset: usize,
    len: usize,
    rights: c_uint,
    key: Option<Out<Key>>,
) -> c_int {
    guarded(|| {
        let (window, key) = (given!(window), given!(key));
        check_flags(rights.into(), (READ | WRITE | ATOMIC) as u64)?;
        // The header's rights have the same bits.
        let rights = Rights::from_bits_truncate(rights as u8);
        let made = window.window.key(offset..offset.saturating_add(len), rights)?;
        let mut keys = window.keys();
        let made = keys.entry(made.id()).or_insert(made);
        key.set(Key {
            bytes: made.as_bytes().as_ptr().cast(),
            len: made.as_bytes().len(),
            id: made.id(),
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_revoke(
    window: Option<&Child<Window>>,
    key_id: u64,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let window = given!(window);
        window.endpoint().check_origin()?;
        let key = window.keys().get(&key_id).cloned();
        let key =
            key.ok_or_else(|| Code::new(ERR_BAD_KEY, &"the window has no key with that id"))?;
        window.endpoint().timed(timeout, |timed| timed.revoke(&key))?;
        window.keys().remove(&key_id);
        Ok(())
    })
}
