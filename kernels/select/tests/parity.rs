//! The parity suite on the CPU, and how devices open.

use spillway_ir::Error;
use spillway_kernels::{DeviceSpec, open, parity};

#[test]
fn every_cpu_kernel_agrees_with_the_reference() {
    let device = open(DeviceSpec::Cpu, None).unwrap().device;
    let report = parity::run(&*device, &parity::Options::default(), &mut |check| println!("{check:?}"));
    assert!(report.passed(), "{:#?}", report.failures().collect::<Vec<_>>());
}

#[test]
fn an_absent_device_is_unavailable_with_a_remedy() {
    for spec in [DeviceSpec::Cuda(999), DeviceSpec::Hip(0)] {
        let opened = open(spec, None).map(|opened| opened.device.info());
        assert!(matches!(&opened, Err(Error::Unavailable { remedy, .. }) if !remedy.is_empty()), "{opened:?}");
    }
}

#[test]
fn a_device_that_was_asked_for_is_never_replaced() {
    let opened = open(DeviceSpec::Cpu, None).unwrap();
    assert!(opened.fall_back(Error::Failed("broken".into())).is_err());
}
