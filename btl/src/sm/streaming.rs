//! Stores that go around the caches.

cfg_select! {
    target_arch = "x86_64" => {
        pub type Vector = std::arch::x86_64::__m128i;
    }
    target_arch = "aarch64" => {
        pub type Vector = [std::arch::aarch64::uint8x16_t; 2];
    }
    _ => {
        pub type Vector = u128;
    }
}

/// # Safety
/// The caller must [`finish`] before anything else touches `to`.
#[inline(always)]
pub unsafe fn store(to: &mut Vector, value: Vector) {
    // SAFETY: each way writes exactly the vector that is borrowed.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => std::arch::x86_64::_mm_stream_si128(to, value),
            target_arch = "aarch64" => std::arch::asm!(
                "stnp {:q}, {:q}, [{}]",
                in(vreg) value[0],
                in(vreg) value[1],
                in(reg) to,
                options(nostack, preserves_flags),
            ),
            _ => std::ptr::write(to, value),
        }
    }
}

/// Makes a later releasing store publish the streamed ones. On Arm it does so anyway.
#[inline(always)]
pub fn finish() {
    // SAFETY: every x86-64 CPU has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// Waits until every store so far has landed. Arm's fences only order them, and let a clock be read.
pub fn settle() {
    // SAFETY: a barrier accesses nothing.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dsb ish", options(nostack, preserves_flags))
    };
    #[cfg(not(target_arch = "aarch64"))]
    byway_process::barrier::full();
}
