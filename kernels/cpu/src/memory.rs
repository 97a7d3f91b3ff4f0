//! Memory that costs nothing until it is touched, and views of it that threads write side by side.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::MmapMut;
use spillway_ir::{Error, Result};

/// A page-aligned array that starts as zeros.
pub struct Zeroed<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Zeroed<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = MmapMut::map_anon(bytes)
            .map_err(|error| Error::Failed(format!("cannot reserve {bytes} bytes of host memory: {error}")))?;
        Ok(Self { map, element: PhantomData })
    }

    /// The bytes of one of its `count` equal parts.
    pub fn part(&mut self, index: usize, count: usize) -> &mut [u8] {
        let bytes = self.map.len() / count;
        &mut self.map[index * bytes..][..bytes]
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}

/// Asks for untouched memory to be backed by huge pages, from every node in use. They stream faster, and a driver pins
/// them faster. Where the system declines, it is merely slower.
pub fn advise_for_weights(bytes: &mut [u8]) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let skipped = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
        let aligned = &mut bytes[skipped..];
        let whole = aligned.len() / HUGE_PAGE * HUGE_PAGE;
        crate::cores::spread_over_nodes(&mut aligned[..whole]);
        // SAFETY: the range is within the slice, and this advice leaves its contents alone.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), whole, libc::MADV_HUGEPAGE) };
    }
    #[cfg(not(target_os = "linux"))]
    crate::cores::spread_over_nodes(bytes);
}

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(pub T);

/// Rounds a count of `f32` up to whole cache lines.
pub fn whole_lines(len: usize) -> usize {
    len.next_multiple_of(crate::simd::CACHE_LINE / size_of::<f32>())
}

/// Splits `len` values off the front of scratch memory, taking [`whole_lines`] so that the rest stays aligned.
pub fn carve<'a>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(whole_lines(len));
    *scratch = rest;
    &mut front[..len]
}

/// A mutable slice seen as rows, of which several threads write different parts.
#[derive(Clone, Copy)]
pub struct Grid<'a, T = f32> {
    start: *mut T,
    len: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a grid stands for a `&mut [T]`, and those who take parts of it promise not to overlap.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(values: &'a mut [T], stride: usize) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), stride, borrow: PhantomData }
    }

    /// The grid whose first element is at this row and column.
    #[inline(always)]
    pub fn at(&self, row: usize, col: usize) -> Self {
        let offset = (row * self.stride + col).min(self.len);
        Self { start: self.start.wrapping_add(offset), len: self.len - offset, ..*self }
    }

    #[inline(always)]
    fn locate(&self, row: usize, cols: Range<usize>) -> *mut [T] {
        assert!(cols.start <= cols.end && cols.end <= self.stride && row * self.stride + cols.end <= self.len);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(row * self.stride + cols.start), cols.len())
    }

    /// # Safety
    ///
    /// Nothing may write these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn read(&self, row: usize, cols: Range<usize>) -> &'a [T] {
        // SAFETY: the elements are in bounds, and the caller keeps writers away.
        unsafe { &*self.locate(row, cols) }
    }

    /// # Safety
    ///
    /// Nothing else may use these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, cols: Range<usize>) -> &'a mut [T] {
        // SAFETY: the elements are in bounds, and the caller has them to itself.
        unsafe { &mut *self.locate(row, cols) }
    }

    /// # Safety
    ///
    /// Nothing else may use this row while the slice lives.
    #[inline(always)]
    pub unsafe fn row(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller has the row to itself.
        unsafe { self.part(row, 0..self.stride) }
    }
}

/// The `index`-th run of `size` among `0..len`, which is empty past the end.
#[inline(always)]
pub fn block(index: usize, size: usize, len: usize) -> Range<usize> {
    (index * size).min(len)..((index + 1) * size).min(len)
}
