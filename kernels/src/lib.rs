//! Opens devices and selects their kernels.
