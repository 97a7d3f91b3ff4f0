//! Selection on devices that wrap the reference.

mod faults;
mod timing;
