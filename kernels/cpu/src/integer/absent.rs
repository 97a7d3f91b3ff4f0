//! Only x86-64 has integer kernels. Elsewhere no inputs are rounded.

use spillway_ir::Format;

use crate::matmul::{Inputs, Matmul};
use crate::pool::Pool;
use crate::simd::Isa;

#[derive(Clone, Copy)]
pub struct Rounded<'a>(&'a std::convert::Infallible);

impl Rounded<'_> {
    /// # Safety
    ///
    /// It cannot be called.
    pub unsafe fn multiply(&self, _: &Matmul<'_>) -> bool {
        match *self.0 {}
    }
}

pub fn takes(_: Format) -> bool {
    false
}

pub fn scratch_len(_: impl IntoIterator<Item = Format>, _: usize, _: usize) -> usize {
    0
}

pub fn round<'a>(
    _: &mut Pool,
    _: Isa,
    _: impl IntoIterator<Item = Format>,
    _: Inputs<'_>,
    _: usize,
    _: &'a mut [f32],
) -> Option<Rounded<'a>> {
    None
}
