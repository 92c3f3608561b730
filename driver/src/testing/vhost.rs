//! A vhost-user back end with the model of a virtio device behind it.
//!
//! It reads the messages itself, and so checks what the driver and its library put on the socket.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::channel;
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::function::{FakeBar, FakeFunction};
use super::virtio::{DRIVER_OK, NOTIFY, STATUS, VirtioNet};
use crate::pci::Registers;

const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_OWNER: u32 = 3;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const SET_VRING_BASE: u32 = 10;
const SET_VRING_KICK: u32 = 12;
const SET_VRING_CALL: u32 = 13;
/// The flags of a reply in version 1.
const REPLY: u32 = 5;

/// A back end that serves one connection, on a thread of its own. Dropping it is its sudden death.
pub struct BackEnd {
    /// Its device.
    pub model: FakeBar<VirtioNet>,
    /// The memory that it was given, and then each queue's call and kick.
    pub files: Vec<File>,
    mappings: Vec<(u64, *mut [u8])>,
    stream: UnixStream,
    /// The thread that reads the kicks, until this pipe is closed.
    thread: Option<(PipeWriter, JoinHandle<()>)>,
    function: Option<FakeFunction<VirtioNet>>,
}

// SAFETY: the pointers are to mappings that it owns.
unsafe impl Send for BackEnd {}

/// The next request, its payload as words, and its files.
fn receive(mut stream: &UnixStream) -> Option<(u32, Vec<u64>, Vec<File>)> {
    let (mut header, mut descriptors) = ([0_u32; 3], [0; 8]);
    let mut into = [libc::iovec { iov_base: header.as_mut_ptr().cast(), iov_len: 12 }];
    // SAFETY: any bytes make a header.
    let (len, count) = unsafe { stream.recv_with_fds(&mut into, &mut descriptors) }.ok()?;
    // SAFETY: the descriptors are new, and ours.
    let files = descriptors[..count].iter().map(|&it| unsafe { File::from_raw_fd(it) }).collect();
    let mut payload = vec![0; header[2] as usize];
    stream.read_exact(&mut payload).ok().filter(|()| len == 12)?;
    Some((
        header[0],
        payload.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect(),
        files,
    ))
}

impl BackEnd {
    /// Answers a port's handshake and starts the device, unless the port hangs up first.
    ///
    /// # Safety
    /// As for [`FakeFunction::new`].
    pub unsafe fn serve(stream: UnixStream, device: VirtioNet) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let (function, model) = unsafe { FakeFunction::new(device) };
        let (files, mappings, function) = (Vec::new(), Vec::new(), Some(function));
        let mut this = Self { model, files, mappings, stream, thread: None, function };
        loop {
            let (request, words, files) = receive(&this.stream)?;
            this.obey(request, &words, &files);
            this.files.extend(files);
            if request == GET_FEATURES && this.files.len() > this.mappings.len() {
                break;
            }
        }

        let copy =
            |index: usize| this.files[this.mappings.len() + index].try_clone().expect("a copy");
        let (call, kicks) = (copy(0), [copy(1), copy(3)]);
        this.model.with(|_, host| host.attach(this.mappings.clone(), call.into()));
        this.model.write(STATUS, DRIVER_OK);
        let (model, (end, ender)) = (this.model.clone(), io::pipe().expect("a pipe"));
        this.thread = Some((ender, thread::spawn(move || pass_on_kicks(&end, &kicks, &model))));
        Some(this)
    }

    /// Makes two into a switch: each frame that one transmits from now on arrives at the other.
    pub fn join([a, b]: [&Self; 2]) {
        for (from, to) in [(a, b), (b, a)] {
            let ((cable, wire), to) = (channel(), to.model.clone());
            from.model.with(|model, _| model.wire = Box::new(move |frame| _ = cable.send(frame)));
            // It ends when the sender is dropped, and never touches the memory of a dropped receiver.
            let arrive = move |frame| {
                to.with(|model, host| (host.mappings() > 0).then(|| model.arrive(host, frame)));
            };
            thread::spawn(move || wire.into_iter().for_each(arrive));
        }
    }

    /// Reads no more kicks.
    pub fn ignore_kicks(&mut self) {
        if let Some((ender, thread)) = self.thread.take() {
            drop(ender);
            _ = thread.join();
        }
    }

    /// Does to the model what a request asks for.
    fn obey(&mut self, request: u32, words: &[u64], files: &[File]) {
        let model = &self.model;
        match (request, words) {
            (SET_OWNER | SET_VRING_CALL | SET_VRING_KICK, _) => {}
            (GET_FEATURES, []) => {
                let offered = model.with(|device, _| device.offered);
                let reply = [request, REPLY, 8, offered as u32, (offered >> 32) as u32];
                _ = self.stream.write_all(reply.map(u32::to_ne_bytes).as_flattened());
            }
            (SET_FEATURES, &[features]) => model.with(|device, _| device.agreed = features),
            (SET_MEM_TABLE, [_, regions @ ..]) => {
                for (&[address, len, user_address, offset], file) in
                    regions.as_chunks().0.iter().zip(files)
                {
                    assert_eq!(address, user_address, "the model knows one kind of address");
                    let (len, access) = (len as usize, ProtFlags::READ | ProtFlags::WRITE);
                    // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
                    let base = unsafe {
                        mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, offset)
                    };
                    let base = base.expect("a region can be mapped").cast();
                    self.mappings.push((address, std::ptr::slice_from_raw_parts_mut(base, len)));
                }
            }
            (SET_VRING_NUM, &[state]) => {
                model.with(|device, _| device.queues[state as u32 as usize].size = state >> 32);
            }
            (SET_VRING_BASE, &[state]) => {
                let is_packed = model.with(|device, _| device.agreed & VirtioNet::PACKED != 0);
                assert_eq!(state >> 32, if is_packed { 1 << 31 | 1 << 15 } else { 0 });
            }
            (SET_VRING_ADDR, &[index, descriptors, used, available, _]) => {
                model.with(|device, _| {
                    device.queues[index as u32 as usize].areas = [descriptors, available, used]
                });
            }
            _ => panic!("request {request} with {words:x?}"),
        }
    }
}

/// Rings the model's doorbells until the pipe is closed.
fn pass_on_kicks(end: &PipeReader, kicks: &[File; 2], model: &FakeBar<VirtioNet>) {
    let sources = [end.as_fd(), kicks[0].as_fd(), kicks[1].as_fd()];
    let mut sources = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
    while retry_on_intr(|| poll(&mut sources, None)).is_ok() && sources[0].revents().is_empty() {
        for (queue, mut kick) in kicks.iter().enumerate() {
            if !sources[1 + queue].revents().is_empty() && kick.read(&mut [0; 8]).is_ok() {
                model.write(NOTIFY + 4 * queue, queue as u16);
            }
        }
    }
}

impl Drop for BackEnd {
    fn drop(&mut self) {
        self.ignore_kicks();
        self.model.with(|model, _| model.wire = Box::new(drop));
        self.function = None;
        for &(_, memory) in &self.mappings {
            // SAFETY: the mapping is ours, and the model lost it with its function.
            unsafe { munmap(memory.cast(), memory.len()) }.expect("a region can be unmapped");
        }
    }
}
