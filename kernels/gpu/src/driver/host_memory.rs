//! Pinned (page-locked) host memory, which the device also reads and writes.

use std::sync::atomic::AtomicU32;

use memmap2::{MmapMut, MmapRaw};
use spillway_ir::{Error, Result};

use crate::compile::shared::{Ptr, Shared, get_all, put_all};

/// Fresh zeroed memory that is quick to pin and to read.
pub fn map(bytes: usize) -> Result<MmapMut> {
    let mut map = MmapMut::map_anon(bytes.max(1)).map_err(|error| {
        Error::unavailable(format!("cannot map {} MiB of host memory: {error}", bytes >> 20), "free some memory")
    })?;
    spillway_cpu::advise_for_weights(&mut map);
    Ok(map)
}

/// A pinned mapping, addressed as the device sees it.
///
/// Each part has one user at a time: events order the step's buffers, and the flag orders the mailbox. That is what
/// callers of the unsafe methods vouch for. Addresses are checked against the mapping.
pub struct Pinned {
    map: MmapRaw,
    device: u64,
}

impl Pinned {
    pub fn new(map: MmapRaw, device: u64) -> Self {
        Self { map, device }
    }

    pub fn start(&self) -> u64 {
        self.device
    }

    fn host<T>(&self, at: Ptr<T>, count: usize) -> *mut T {
        let offset = at.0.wrapping_sub(self.device) as usize;
        assert!(offset <= self.map.len() && count * size_of::<T>() <= self.map.len() - offset);
        self.map.as_mut_ptr().wrapping_add(offset).cast()
    }

    /// # Safety
    /// Nothing else may use these values while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the parts have different owners")]
    pub unsafe fn slice<T: bytemuck::Pod>(&self, at: Ptr<T>, count: usize) -> &mut [T] {
        // SAFETY: the range is mapped, the arena aligned it, any bits are a `T`, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.host(at, count), count) }
    }

    /// # Safety
    /// Nothing else may use the destination meanwhile.
    pub unsafe fn write<T: Shared>(&self, at: Ptr<T>, values: &[T]) {
        // SAFETY: the caller has the range alone.
        put_all(values, unsafe { self.slice(at.cast(), size_of_val(values)) });
    }

    /// # Safety
    /// Nothing else may use the source meanwhile.
    pub unsafe fn read<T: Shared>(&self, at: Ptr<T>, count: usize) -> Vec<T> {
        // SAFETY: the caller has the range alone.
        get_all(unsafe { self.slice(at.cast(), count * size_of::<T>()) })
    }

    pub fn flag(&self, at: Ptr<u32>) -> &AtomicU32 {
        // SAFETY: the word is mapped and aligned, and the host reaches it only through this atomic.
        unsafe { AtomicU32::from_ptr(self.host(at, 1)) }
    }
}
