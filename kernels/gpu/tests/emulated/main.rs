//! The GPU back end without a GPU: every kernel is compiled by NVRTC, and run on the CPU against the reference.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod driver;

use std::sync::Arc;

use driver::{Emulator, FILES_LOADED};
use spillway_gpu::GpuDevice;
use spillway_kernels::parity::{self, Options};

const HOPPER: (u32, usize) = (90, 227 << 10);

fn check_parity((architecture, shared_memory): (u32, usize), filter: &str) {
    let emulator = Arc::new(Emulator::new(architecture, shared_memory));
    let options = Options { filter: Some(std::env::var("FILTER").unwrap_or(filter.into())), full: false };
    let t = std::time::Instant::now();
    let report = parity::run(&GpuDevice::new(emulator.clone()), &options, &mut |check| {
        println!("{:?} {} {:?} {:?} {:?}", t.elapsed(), check.name, check.error, check.tolerance, check.failure)
    });
    assert!(report.passed(), "{:#?}", report.failures().collect::<Vec<_>>());
    let state = emulator.state.lock().unwrap();
    assert_eq!((state.allocated(), state.pinned()), (0, 0), "memory was left behind");
}

#[test]
fn every_kernel_agrees_with_the_reference() {
    check_parity(HOPPER, "*");
    let loaded = FILES_LOADED.lock().unwrap();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/device")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(!name.ends_with(".cu") || loaded.contains(&name), "{name} was never compiled");
    }
}
