//! Copying bytes that are too many to lie in a core's own caches.

/// As `copy_from_slice`.
pub(crate) fn copy_uncached(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if *x86::MEMCPY_FETCHES_LATE {
        return x86::copy_fetching_ahead(to, from);
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86 {
    use std::arch::x86_64::{__cpuid_count, _MM_HINT_ET0, _MM_HINT_T1, _mm_prefetch};
    use std::sync::LazyLock;

    const LINE: usize = 64;
    const AHEAD: usize = 32 * LINE;

    /// True from Ivy Bridge to Cascade Lake, where `memcpy` is `rep movsb` in its older form. On a Skylake
    /// that takes a quarter longer than the loop below.
    pub(super) static MEMCPY_FETCHES_LATE: LazyLock<bool> = LazyLock::new(|| {
        const FAST_SHORT_REP_MOV: u32 = 1 << 4;
        is_x86_feature_detected!("ermsb") && __cpuid_count(7, 0).edx & FAST_SHORT_REP_MOV == 0
    });

    pub(super) fn copy_fetching_ahead(to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        let (targets, last_target) = to.as_chunks_mut::<LINE>();
        let (sources, last_source) = from.as_chunks::<LINE>();
        for (target, source) in targets.iter_mut().zip(sources) {
            // SAFETY: every x86-64 processor has SSE, and a prefetch faults at no address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T1>(source.as_ptr().wrapping_add(AHEAD).cast());
                _mm_prefetch::<_MM_HINT_ET0>(target.as_ptr().wrapping_add(AHEAD).cast());
            }
            *target = *source;
        }
        last_target.copy_from_slice(last_source);
    }

    #[test]
    fn every_length_and_offset_is_copied_exactly() {
        let from: Vec<u8> = (1..=u8::MAX).collect();
        for (start, len) in (0..LINE).flat_map(|start| (0..3 * LINE).map(move |len| (start, len))) {
            let (mut to, mut expected) = ([0; 4 * LINE], [0; 4 * LINE]);
            copy_fetching_ahead(&mut to[start..][..len], &from[..len]);
            expected[start..][..len].copy_from_slice(&from[..len]);
            assert_eq!(to, expected);
        }
    }
}
