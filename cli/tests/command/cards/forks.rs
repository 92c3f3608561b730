//! Which registered pages a forked child gets. Each test has a process of its own, on a stand-in.

use std::ptr::{self, NonNull};

use byway_verbs::ibv::Ibv;
use byway_verbs::{Access, Device, MemoryRegion, PortOptions, ProtectionDomain};

const PAGES: usize = 4;

/// Private pages that are never unmapped, and a domain to register them in.
struct Memory {
    start: *mut u8,
    page: usize,
    domain: ProtectionDomain<Ibv>,
}

impl Memory {
    /// If `is_old`, `uname` tells this thread of Linux 2.6.
    fn new(is_old: bool) -> Self {
        const UNAME26: libc::c_ulong = 0x2_0000;
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: the personality changes only what `uname` says, and the kernel picks the address.
        let (start, page) = unsafe {
            assert!(!is_old || libc::personality(UNAME26) != -1);
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            (libc::mmap(ptr::null_mut(), PAGES * page, rights, kind, -1, 0).cast(), page)
        };
        let device = Device::open(&Ibv, None, &PortOptions::default()).unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        // As another library would have, which makes it too late for `ibv_fork_init`.
        MemoryRegion::new(&domain, 1, Access::empty()).unwrap();
        Self { start, page, domain }
    }

    /// Registers a page's length from the middle of this page on.
    fn register(&self, first: usize) -> MemoryRegion<Ibv> {
        let start = NonNull::new(self.start.wrapping_add(first * self.page + self.page / 2));
        let memory = NonNull::slice_from_raw_parts(start.unwrap(), self.page);
        // SAFETY: the memory is never unmapped, and no reference is made to it.
        unsafe { MemoryRegion::register(&self.domain, memory, Access::LOCAL_WRITE) }.unwrap()
    }

    /// Which of the pages a child has.
    fn inherited(&self) -> [bool; PAGES] {
        // SAFETY: the child makes only system calls, and `msync` fails where nothing is mapped.
        std::array::from_fn(|index| unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit(-libc::msync(
                    self.start.add(index * self.page).cast(),
                    1,
                    libc::MS_ASYNC,
                ));
            }
            assert!(libc::waitpid(child, &mut status, 0) == child && libc::WIFEXITED(status));
            libc::WEXITSTATUS(status) == 0
        })
    }

    fn assert_untouched(&self) {
        let _region = self.register(1);
        assert_eq!(self.inherited(), [true; PAGES]);
    }
}

#[test]
#[ignore = "a part of another test"]
fn on_an_old_kernel() {
    let memory = Memory::new(true);
    let (first, second) = (memory.register(0), memory.register(1));
    assert_eq!(memory.inherited(), [false, false, false, true]);
    drop(first);
    assert_eq!(memory.inherited(), [true, false, false, true]);
    drop(second);
    assert_eq!(memory.inherited(), [true; PAGES]);
}

#[test]
#[ignore = "a part of another test"]
fn on_a_new_kernel() {
    Memory::new(false).assert_untouched();
}

#[test]
#[ignore = "a part of another test"]
fn on_an_old_kernel_that_has_been_mended() {
    Memory::new(true).assert_untouched();
}

#[test]
#[ignore = "a part of another test"]
fn where_libibverbs_guards_them() {
    Memory::new(true).assert_untouched();
}
