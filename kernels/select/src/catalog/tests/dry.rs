//! A driver that runs nothing, and notes what each kernel's launches ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::sync::Mutex;

use spillway_gpu::driver::{Driver, Event, Function, Graph, Launch, Resource, Stream, Target};
use spillway_ir::Result;

#[derive(Default)]
pub struct DryRunDriver {
    pub target: Target,
    /// Each kernel's file, and a line for each of its constants and includes.
    forms: Mutex<Vec<String>>,
    launched: Mutex<BTreeSet<String>>,
    /// The most dynamic shared memory, by source file.
    pub shared: Mutex<BTreeMap<String, usize>>,
}

impl DryRunDriver {
    pub fn new(target: Target) -> Self {
        Self { target, ..Self::default() }
    }

    /// The forms that were launched since the last call.
    pub fn take_launched(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.launched.lock().unwrap())
    }
}

impl Driver for DryRunDriver {
    fn target(&self) -> &Target {
        &self.target
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let files = source.lines().filter_map(|line| line.strip_prefix("#line 1 \"")?.strip_suffix('"'));
        let (kernel, includes): (Vec<_>, Vec<_>) = files.partition(|file| file.ends_with(".cu"));
        let constants = source.lines().map_while(|line| line.strip_prefix("#define ")).collect();
        Ok([kernel, constants, includes].concat().join("\n").into())
    }

    fn load(&self, image: &[u8], _: &CStr) -> Result<Function> {
        let mut forms = self.forms.lock().unwrap();
        forms.push(String::from_utf8_lossy(image).into());
        Ok(Function(forms.len() - 1))
    }

    unsafe fn launch(&self, _: Stream, launch: &Launch, _: &[u8]) -> Result<()> {
        let form = self.forms.lock().unwrap()[launch.function.0].clone();
        let file = form.lines().next().unwrap().to_owned();
        self.launched.lock().unwrap().insert(form);
        let [_, height, depth] = launch.grid;
        assert!(
            launch.threads <= 1024 && height.max(depth) < 1 << 16 && !launch.grid.contains(&0),
            "{file}: {launch:?}"
        );
        let mut shared = self.shared.lock().unwrap();
        let max = shared.entry(file).or_default();
        *max = (*max).max(launch.shared_bytes as usize);
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<u64> {
        Ok(1 << 40)
    }

    unsafe fn pin(&self, start: *mut u8, _: usize) -> Result<u64> {
        Ok(start as u64)
    }

    fn stream(&self) -> Result<Stream> {
        Ok(Stream(0))
    }

    fn event(&self) -> Result<Event> {
        Ok(Event(0))
    }

    unsafe fn release(&self, _: Resource) {}

    unsafe fn upload(&self, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _: &mut [u8], _: u64) -> Result<()> {
        Ok(())
    }

    unsafe fn copy_in(&self, _: Stream, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn await_word(&self, _: Stream, _: u64, _: u32) -> Result<()> {
        Ok(())
    }

    fn record(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn await_event(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn is_done(&self, _: Event) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn begin_capture(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn end_capture(&self, _: Stream) -> Result<Graph> {
        Ok(Graph(0))
    }

    fn replay(&self, _: Stream, _: Graph) -> Result<()> {
        Ok(())
    }
}
