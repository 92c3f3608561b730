//! Forwards bursts of 32 frames through a fake virtio device, for callgrind to count.
//!
//! Usage: `valgrind --tool=callgrind --toggle-collect='*forward_burst*' forwarding_cost split|packed`
//!
//! The device works between bursts, so the count is of the driver, the swap of addresses, and the
//! fake doorbell, which `callgrind_annotate` lists under `testing`.

use std::hint::black_box;

use byway_driver::testing::{FakeFunction, Pci, VirtioNet};
use byway_driver::{Frame, Options, PoolMut, Port, Result, RingFormat};

const BURST: usize = 32;
const BURSTS: usize = 1000;

#[inline(never)]
fn forward_burst(port: &mut dyn Port, frames: &mut Vec<Frame>) -> Result<usize> {
    port.receive(frames, BURST)?;
    swap_addresses(port.pool(), frames);
    port.transmit(frames)
}

fn swap_addresses(mut pool: PoolMut, frames: &mut [Frame]) {
    for frame in frames {
        let (to, from) = pool.bytes_mut(frame)[..12].split_at_mut(6);
        to.swap_with_slice(from);
    }
}

fn main() -> Result<()> {
    let mut options = Options::default();
    let is_split = std::env::args().any(|word| word == "split");
    options.ring_format = Some(if is_split { RingFormat::Split } else { RingFormat::Packed });
    // SAFETY: the model works only between bursts, when no frame is borrowed.
    let (function, device) = unsafe { FakeFunction::new(VirtioNet::new(1)) };
    let (mut port, mut frames) = (Pci::open(function, &options)?, Vec::with_capacity(BURST));
    let mut forwarded = 0;
    for _ in 0..BURSTS {
        device.with(|model, host| {
            model.is_paused = true;
            model.inbox.extend(vec![vec![0; 60]; BURST]);
            model.work(host);
        });
        // As in `byway nic forward`, the compiler does not know which port it is.
        forwarded += forward_burst(black_box(&mut port), &mut frames)?;
    }
    println!("{forwarded} frames forwarded on {:?} rings", port.ring_format());
    Ok(())
}
