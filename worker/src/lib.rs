//! Spillway's step loop, memory plan and caches for one device.
