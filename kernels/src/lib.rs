//! Opens devices and selects their kernels.

mod spec;

pub use spec::DeviceSpec;
