//! The CPU back end.

use std::ops::Range;
use std::sync::Arc;

use spillway_backend::{
    Backend, Candidate, Choices, Device, DeviceInfo, Error, Footprint, Layout, MatrixView, Op, Program, Progress, Result,
};

/// The processor as a device.
pub struct CpuDevice(());

impl CpuDevice {
    pub fn open(_threads: Option<usize>) -> Result<Self> {
        Ok(Self(()))
    }
}

impl Device for CpuDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: "cpu".into(), family: "cpu", name: "CPU".into(), memory: None }
    }

    fn candidates(&self, _: &Op) -> Vec<Candidate> {
        Vec::new()
    }

    fn footprint(&self, _: &Program, _: &Layout) -> Footprint {
        Footprint::default()
    }

    fn load(&self, _: Arc<Program>, _: &Layout, _: &Choices, _: Progress<'_>) -> Result<Box<dyn Backend>> {
        Err(Error::unavailable("the CPU back end has no kernels", "use another device"))
    }
}

/// One expert, and the consecutive rows of the inputs and outputs that it owns.
pub struct ExpertTask<'a> {
    pub gate: MatrixView<'a>,
    pub up: MatrixView<'a>,
    pub down: MatrixView<'a>,
    pub rows: Range<usize>,
}

/// Computes experts on the CPU for another device.
pub struct ExpertRunner(());

impl ExpertRunner {
    pub fn new(_threads: Option<usize>) -> Result<Self> {
        Err(Error::unavailable("the CPU back end has no kernels", "use another device"))
    }

    pub fn threads(&self) -> usize {
        1
    }

    pub fn run(&mut self, _tasks: &[ExpertTask<'_>], _inputs: &[f32], _outputs: &mut [f32]) {}

    pub fn set_alert(&self, _alert: bool) {}
}
