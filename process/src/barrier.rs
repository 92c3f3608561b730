//! Ordering between this CPU's accesses and those of a device or another CPU.
//!
//! x86 keeps stores in order and loads in order, towards devices too, so there only [`full`] is an
//! instruction. Arm keeps neither, and its ordinary fences reach only other CPUs. So there each
//! barrier names the outer domain, as those of Linux and rdma-core do, which takes in the CPUs as well.

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, $ordering:ident, $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier accesses nothing. The compiler must assume that it accesses anything,
            // so it moves no access across.
            #[cfg(target_arch = "aarch64")]
            unsafe { std::arch::asm!($arm, options(nostack, preserves_flags)) };
            #[cfg(not(target_arch = "aarch64"))]
            std::sync::atomic::fence(std::sync::atomic::Ordering::$ordering);
        }
    };
}

barrier!(
    /// Earlier loads and stores are over before a later store is seen, a doorbell included.
    before_publishing, Release, "dmb osh"
);
barrier!(
    /// Later accesses follow whatever was written before the word that was just read.
    after_observing, Acquire, "dmb oshld"
);
barrier!(
    /// Earlier stores are seen before a later load is made.
    full, SeqCst, "dmb osh"
);
