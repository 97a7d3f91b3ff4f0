//! Calls into the runtime that survive any status.
//!
//! `hip-sys` declares statuses as an enum of ROCm 5's, so receiving a newer one would be undefined. Its functions are
//! therefore called as what they are in C: functions that return a number.

use std::ffi::{CStr, c_char};
use std::hint::black_box;
use std::mem::transmute;

use hip_sys::hiprt::{self, hipError_t};
use spillway_ir::{Error, Result};

/// A function of the runtime.
pub trait Function {
    type Numeric;

    fn numeric(self) -> Self::Numeric;
}

macro_rules! functions {
    ($(($($argument:ident),*))*) => {$(
        impl<$($argument),*> Function for unsafe extern "C" fn($($argument),*) -> hipError_t {
            type Numeric = unsafe extern "C" fn($($argument),*) -> u32;

            fn numeric(self) -> Self::Numeric {
                // SAFETY: the enum is a `u32`. The optimizer is kept from finding the declaration again.
                black_box(unsafe { transmute::<Self, Self::Numeric>(self) })
            }
        }
    )*};
}
functions!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, F, G, H, I, J, K));

/// Calls the runtime, and gives its status.
macro_rules! status {
    (@any $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let function: unsafe extern "C" fn($($crate::call::status!(@any $argument)),*) -> _ = hip_sys::hiprt::$function;
        $crate::call::Function::numeric(function)($($argument),*)
    }};
}

/// The same, with the call's name in its error.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        $crate::call::check(stringify!($function), $crate::call::status!($function $arguments))
    };
}
pub(crate) use {call, status};

pub fn check(what: &str, status: u32) -> Result<()> {
    if status == hipError_t::hipSuccess as u32 {
        return Ok(());
    }
    type Name<Status> = unsafe extern "C" fn(Status) -> *const c_char;
    // SAFETY: the function takes any number, and gives a static string or null.
    let name = unsafe {
        let name = black_box(transmute::<Name<hipError_t>, Name<u32>>(hiprt::hipGetErrorName))(status);
        name.as_ref().map(|name| CStr::from_ptr(name).to_string_lossy())
    };
    Err(Error::Failed(format!("{what} failed with {} ({status})", name.unwrap_or("an unknown status".into()))))
}
