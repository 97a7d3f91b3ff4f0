//! Opens devices and selects their kernels.
//!
//! Nothing that a device promises is trusted: [`select`] tries each kernel against the [`Reference`] before it serves,
//! and [`parity`] does the same for every kernel that a device has.

pub mod catalog;
pub mod device_query;
mod hip;
mod open;
pub mod parity;
mod probe;
mod reference;
mod selection;
mod spec;
pub mod watchdog;

pub use open::{Opened, open, open_watched};
pub use reference::Reference;
pub use selection::{Kernel, Reason, Rejection, Selection, Tuning, fastest, select, select_with};
pub use spec::DeviceSpec;
