//! Calls into the driver that survive any status.
//!
//! `cudarc` declares statuses as an enum of CUDA 12.9's, so receiving a newer one would be undefined. Its declarations
//! give only the arguments' types here, and each function is called as what it is in C: one that returns a number.

use std::ffi::{CStr, c_char};
use std::mem::transmute_copy;

use cudarc::driver::sys::{self, CUresult};
use spillway_ir::{Error, Result};

/// A function as `cudarc` declares it.
pub trait Declared {
    type Numeric;
}

macro_rules! declared {
    ($(($($argument:ident),*))*) => {$(
        impl<$($argument),*> Declared for unsafe fn($($argument),*) -> CUresult {
            type Numeric = unsafe extern "C" fn($($argument),*) -> u32;
        }
    )*};
}
declared!(()(A)(A, B)(A, B, C)(A, B, C, D));

/// # Safety
/// The driver's library must be present.
pub unsafe fn address_of(function: &str) -> Option<usize> {
    // SAFETY: the caller vouches for the library, and the symbol is read only as an address.
    unsafe { sys::culib().get::<*const u8>(function.as_bytes()).ok().map(|symbol| *symbol as usize) }
}

/// # Safety
/// The address must be that of the driver's function which is declared so.
pub unsafe fn numeric<F: Declared>(_: F, address: usize) -> F::Numeric {
    // SAFETY: `Numeric` is a function pointer, and the enum is a `u32`.
    unsafe { transmute_copy(&address) }
}

/// Calls the driver, and gives its status.
macro_rules! status {
    (@any $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::driver::cuda::call;
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let declared: unsafe fn($(call::status!(@any $argument)),*) -> _ = cudarc::driver::sys::$function;
        match *ADDRESS.get_or_init(|| call::address_of(stringify!($function))) {
            Some(address) => call::numeric(declared, address)($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as u32,
        }
    }};
}

/// The same, with the call's name in its error.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        $crate::driver::cuda::call::check(stringify!($function), $crate::driver::cuda::call::status!($function $arguments))
    };
}
pub(super) use {call, status};

/// # Safety
/// The driver's library must be present.
pub unsafe fn check(what: &str, status: u32) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS as u32 {
        return Ok(());
    }
    let mut name: *const c_char = std::ptr::null();
    // SAFETY: that is the function's type. It takes any number, and gives a static string or null.
    let name = unsafe {
        let get = sys::culib().get::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>(b"cuGetErrorName");
        get.ok().and_then(|get| (get(status, &mut name) == 0 && !name.is_null()).then(|| CStr::from_ptr(name)))
    };
    let name = name.map_or_else(|| format!("status {status}"), |name| name.to_string_lossy().into());
    Err(Error::Failed(format!("{what} failed with {name}")))
}
