//! Empty libraries, which are loaded only to be the last in the loader's list.
//!
//! A library that is watched must stay loaded. To keep one of the program's would leave it with the old
//! code of a plug-in that it has unloaded and replaced.

use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Ehdr, Elf64_Phdr, PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD};
use rustix::fs::{MemfdFlags, memfd_create};

use super::loader::Library;

/// Each costs a page and a descriptor for good.
const MAX_MARKERS: usize = 64;

/// The tags of `<elf.h>`.
const DT_NULL: usize = 0;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_STRSZ: usize = 10;
const DT_SYMENT: usize = 11;

/// An ELF file with no code and no symbols.
#[repr(C)]
struct Image {
    header: Elf64_Ehdr,
    segments: [Elf64_Phdr; 3],
    dynamic: [[usize; 2]; 6],
    /// The null symbol, which also serves as the empty string and as a hash table with no buckets.
    zeros: [u8; 24],
}

impl Image {
    fn new() -> Self {
        let segment = |p_type, start: usize, end: usize| Elf64_Phdr {
            p_type,
            p_flags: PF_R | PF_W,
            p_offset: start as u64,
            p_vaddr: start as u64,
            p_paddr: start as u64,
            p_filesz: (end - start) as u64,
            p_memsz: (end - start) as u64,
            p_align: if p_type == PT_LOAD { rustix::param::page_size() as u64 } else { 8 },
        };
        let (dynamic, zeros) =
            (std::mem::offset_of!(Self, dynamic), std::mem::offset_of!(Self, zeros));
        Self {
            header: Elf64_Ehdr {
                // 64 bits, little-endian, version 1.
                e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
                e_type: libc::ET_DYN,
                e_machine: if cfg!(target_arch = "aarch64") {
                    libc::EM_AARCH64
                } else {
                    libc::EM_X86_64
                },
                e_version: 1,
                e_entry: 0,
                e_phoff: size_of::<Elf64_Ehdr>() as u64,
                e_shoff: 0,
                e_flags: 0,
                e_ehsize: size_of::<Elf64_Ehdr>() as u16,
                e_phentsize: size_of::<Elf64_Phdr>() as u16,
                e_phnum: 3,
                e_shentsize: 0,
                e_shnum: 0,
                e_shstrndx: 0,
            },
            // Without the last, the loader would make every stack executable.
            segments: [
                segment(PT_LOAD, 0, size_of::<Self>()),
                segment(PT_DYNAMIC, dynamic, zeros),
                segment(PT_GNU_STACK, 0, 0),
            ],
            dynamic: [
                [DT_HASH, zeros],
                [DT_STRTAB, zeros],
                [DT_STRSZ, 1],
                [DT_SYMTAB, zeros],
                [DT_SYMENT, 24],
                [DT_NULL, 0],
            ],
            zeros: [0; 24],
        }
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: every field is a number, and there is no padding between them.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

/// Loads another marker, for good. There is none if too many have been tried, or `/proc` is not mounted.
pub fn load() -> Option<&'static Library> {
    static TRIED: AtomicUsize = AtomicUsize::new(0);
    if TRIED.fetch_add(1, Ordering::Relaxed) >= MAX_MARKERS {
        return None;
    }
    let _plugged = byway_process::Plugged::streams();
    let mut file = File::from(memfd_create("byway-marker", MemfdFlags::CLOEXEC).ok()?);
    file.write_all(Image::new().as_bytes()).ok()?;
    // A debugger opens each library by its name, and would take `self` for itself.
    let process = std::fs::read_link("/proc/self").ok()?;
    let name = CString::new(format!("/proc/{}/fd/{}", process.display(), file.as_raw_fd())).ok()?;
    // SAFETY: it has no code.
    let library = unsafe { Library::open(&name, 0) }?;
    // The loader knows a library by its name, so that must never be another's.
    Some(&Box::leak(Box::new((library, file))).0)
}
