//! The `bpf` system call: maps, programs, and the links that attach programs to interfaces.
//!
//! Each object lasts as long as some descriptor, or some other object, refers to it.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{
    BPF_NOEXIST, bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_link_info, bpf_map_info,
    bpf_map_type, bpf_prog_info, bpf_prog_type,
};
use rustix::io::{Errno, Result};

/// A type of integers alone, so that any bytes are a value.
///
/// # Safety
/// That must be so.
pub unsafe trait Plain: Copy {}

// SAFETY: it is an integer.
unsafe impl Plain for i32 {}
// SAFETY: linux/bpf.h makes these of integers, and holds addresses as integers too.
unsafe impl Plain for bpf_attr {}
// SAFETY: as above.
unsafe impl Plain for bpf_prog_info {}
// SAFETY: as above.
unsafe impl Plain for bpf_map_info {}
// SAFETY: as above.
unsafe impl Plain for bpf_link_info {}

/// A `T` that starts as zeros. The kernel refuses any other value in a byte that it does not use,
/// and moving a bare `T` could leave anything in its padding.
#[derive(Clone, Copy)]
#[repr(C)]
union Zeroed<T: Plain> {
    value: T,
    words: [u64; 32],
}

type Request = Zeroed<bpf_attr>;

impl<T: Plain> Zeroed<T> {
    fn new() -> Self {
        const { assert!(size_of::<T>() <= size_of::<[u64; 32]>()) };
        Self { words: [0; 32] }
    }
}

impl<T: Plain> Deref for Zeroed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the words cover it, and any bytes are a value.
        unsafe { &self.value }
    }
}

impl<T: Plain> DerefMut for Zeroed<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut self.value }
    }
}

/// A map from an index to a `V`. A map of sockets, or of other maps, is given their descriptors.
#[derive(Debug)]
pub struct Map<V>(OwnedFd, PhantomData<V>);

impl<V: Plain> Map<V> {
    /// A map of maps needs an example of those, as its `inner`.
    pub fn new(
        kind: bpf_map_type,
        name: &str,
        entries: u32,
        inner: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let mut request = Request::new();
        request.__bindgen_anon_1.map_type = kind as u32;
        request.__bindgen_anon_1.map_name = object_name(name);
        request.__bindgen_anon_1.key_size = size_of::<u32>() as u32;
        request.__bindgen_anon_1.value_size = size_of::<V>() as u32;
        request.__bindgen_anon_1.max_entries = entries;
        request.__bindgen_anon_1.inner_map_fd = inner.map_or(0, raw);
        // SAFETY: the request holds no address.
        unsafe { open(bpf_cmd::BPF_MAP_CREATE, request) }.map(|map| Self(map, PhantomData))
    }

    /// The one of this name among those that a program uses.
    pub fn of(program: BorrowedFd<'_>, name: &str) -> Result<Self> {
        let mut ids = [0u32; 8];
        let mut query = Zeroed::<bpf_prog_info>::new();
        (query.map_ids, query.nr_map_ids) = (ids.as_mut_ptr() as u64, ids.len() as u32);
        // SAFETY: the one address is of as many ids as it says.
        unsafe { describe(program, query) }?;
        for id in ids.into_iter().take_while(|&id| id != 0) {
            let map = by_id(bpf_cmd::BPF_MAP_GET_FD_BY_ID, id)?;
            let info: bpf_map_info = info(map.as_fd())?;
            let sizes = (info.key_size as usize, info.value_size as usize);
            if info.name == object_name(name) && sizes == (size_of::<u32>(), size_of::<V>()) {
                return Ok(Self(map, PhantomData));
            }
        }
        Err(Errno::NOENT)
    }

    pub fn get(&self, index: u32) -> Result<V> {
        let mut value = *Zeroed::<V>::new();
        self.access(bpf_cmd::BPF_MAP_LOOKUP_ELEM, index, &mut value, 0).map(|()| value)
    }

    pub fn set(&self, index: u32, mut value: V) -> Result<()> {
        self.access(bpf_cmd::BPF_MAP_UPDATE_ELEM, index, &mut value, 0)
    }

    /// Sets an entry unless it is set, in one step, and says whether it did.
    pub fn insert(&self, index: u32, mut value: V) -> Result<bool> {
        match self.access(bpf_cmd::BPF_MAP_UPDATE_ELEM, index, &mut value, BPF_NOEXIST) {
            Err(Errno::EXIST) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn access(&self, command: bpf_cmd, index: u32, value: &mut V, flags: u32) -> Result<()> {
        let mut request = Request::new();
        request.__bindgen_anon_2.map_fd = raw(self.as_fd());
        request.__bindgen_anon_2.key = &raw const index as u64;
        request.__bindgen_anon_2.__bindgen_anon_1.value = std::ptr::from_mut(value) as u64;
        request.__bindgen_anon_2.flags = flags.into();
        // SAFETY: the key and the value are alive, and have the map's sizes.
        unsafe { bpf(command, &mut request) }.map(drop)
    }
}

impl<V> AsFd for Map<V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A ring buffer of `size` bytes, which is a power of two and a multiple of a page.
pub fn ring_buffer(size: usize) -> Result<OwnedFd> {
    let mut request = Request::new();
    request.__bindgen_anon_1.map_type = bpf_map_type::BPF_MAP_TYPE_RINGBUF as u32;
    request.__bindgen_anon_1.max_entries = size as u32;
    // SAFETY: the request holds no address.
    unsafe { open(bpf_cmd::BPF_MAP_CREATE, request) }
}

/// Loads an XDP program.
pub fn load(name: &str, code: &[bpf_insn]) -> Result<OwnedFd> {
    let mut request = Request::new();
    request.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
    request.__bindgen_anon_3.prog_name = object_name(name);
    request.__bindgen_anon_3.license = c"MIT OR Apache-2.0".as_ptr() as u64;
    request.__bindgen_anon_3.insns = code.as_ptr() as u64;
    request.__bindgen_anon_3.insn_cnt = code.len() as u32;
    loop {
        // SAFETY: the code and the licence are alive.
        match unsafe { open(bpf_cmd::BPF_PROG_LOAD, request) } {
            // A signal interrupted the verifier.
            Err(Errno::AGAIN) => {}
            outcome => return outcome,
        }
    }
}

/// Runs an XDP program on a copy of `frame`, as if that had arrived on the loopback interface. Its
/// verdict is not acted on.
pub fn run(program: BorrowedFd<'_>, frame: &[u8]) -> Result<()> {
    let mut request = Request::new();
    request.test.prog_fd = raw(program);
    request.test.data_in = frame.as_ptr() as u64;
    request.test.data_size_in = frame.len() as u32;
    // SAFETY: the frame is alive, and is only read.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut request) }.map(drop)
}

/// Attaches an XDP program for as long as any process has a descriptor of the link.
pub fn link(program: BorrowedFd<'_>, interface_index: u32, flags: u32) -> Result<OwnedFd> {
    let mut request = Request::new();
    request.link_create.__bindgen_anon_1.prog_fd = raw(program);
    request.link_create.__bindgen_anon_2.target_ifindex = interface_index;
    request.link_create.attach_type = bpf_attach_type::BPF_XDP as u32;
    request.link_create.flags = flags;
    // SAFETY: the request holds no address.
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, request) }
}

/// Any process's program. This and [`link_of`] need `CAP_SYS_ADMIN`.
pub fn program(id: u32) -> Result<OwnedFd> {
    by_id(bpf_cmd::BPF_PROG_GET_FD_BY_ID, id)
}

/// The link that attaches a program, or `ENOENT`.
pub fn link_of(program_id: u32) -> Result<OwnedFd> {
    // Links of some other kinds cannot be described.
    let is_it =
        |link: &OwnedFd| info(link.as_fd()).is_ok_and(|it: bpf_link_info| it.prog_id == program_id);
    let mut id = 0;
    loop {
        let mut request = Request::new();
        request.__bindgen_anon_6.__bindgen_anon_1.start_id = id;
        // SAFETY: the request holds no address, and its fields are integers.
        id = unsafe {
            bpf(bpf_cmd::BPF_LINK_GET_NEXT_ID, &mut request)?;
            request.__bindgen_anon_6.next_id
        };
        match by_id(bpf_cmd::BPF_LINK_GET_FD_BY_ID, id) {
            Ok(link) if is_it(&link) => return Ok(link),
            // It is another's, or has just gone, or is still being made.
            Ok(_) | Err(Errno::NOENT | Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
    }
}

/// What the kernel says of an object, as the `bpf_*_info` of its kind.
pub fn info<T: Plain>(object: BorrowedFd<'_>) -> Result<T> {
    // SAFETY: zeros hold no address.
    unsafe { describe(object, Zeroed::new()) }
}

/// # Safety
/// Every address in `info` must be of as much writable memory as it says.
unsafe fn describe<T: Plain>(object: BorrowedFd<'_>, mut info: Zeroed<T>) -> Result<T> {
    let mut request = Request::new();
    request.info.bpf_fd = raw(object);
    request.info.info = &raw mut info as u64;
    request.info.info_len = size_of::<T>() as u32;
    // SAFETY: `info` has the size that is given, and the caller vouches for its contents.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut request) }.map(|_| *info)
}

fn by_id(command: bpf_cmd, id: u32) -> Result<OwnedFd> {
    let mut request = Request::new();
    request.__bindgen_anon_6.__bindgen_anon_1.start_id = id;
    // SAFETY: the request holds no address.
    unsafe { open(command, request) }
}

fn raw(object: BorrowedFd<'_>) -> u32 {
    object.as_raw_fd() as u32
}

fn object_name(name: &str) -> [libc::c_char; 16] {
    std::array::from_fn(|index| name.as_bytes().get(index).map_or(0, |&byte| byte as _))
}

/// # Safety
/// As for [`bpf`], and the command must be one that gives a new descriptor.
unsafe fn open(command: bpf_cmd, mut request: Request) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for both.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, &mut request)?)) }
}

/// # Safety
/// Every address in the request must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, request: &mut Request) -> Result<RawFd> {
    let request = std::ptr::from_mut(request);
    // SAFETY: the request has the size that is given, and the caller vouches for its contents.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, request, size_of::<bpf_attr>()) } {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result as RawFd),
    }
}
