//! The HIP driver against `double.cpp`, which tests/run-hip puts in the place of ROCm.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use libloading::os::unix::Library;
use spillway_gpu::GpuDevice;
use spillway_gpu::driver::Resource;
use spillway_hip::vram;
use spillway_ir::{
    BackendConfig, Batch, Choices, Device, Error, ExpertSettings, Op, Result, Sequence, Strategy, Token,
};
use spillway_kernels::device_query::sample_program;
use spillway_kernels::parity::{self, Options};

/// A status that no ROCm has yet.
const NEW_STATUS: c_int = 9999;

/// The double's controls, which one test has at a time.
struct Double(MutexGuard<'static, Option<Library>>);

impl Double {
    fn take() -> Self {
        static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);
        let mut double = Self(LIBRARY.lock().unwrap_or_else(PoisonError::into_inner));
        *double.0 = Some(Library::this());
        double.fail("", 0, 0);
        double
    }

    /// # Safety
    /// `T` must be the function's type.
    unsafe fn function<T: Copy>(&self, name: &str) -> T {
        // SAFETY: the caller vouches for the type.
        *unsafe { self.0.as_ref().unwrap().get(name.as_bytes()) }.expect("tests/run-hip runs this test")
    }

    fn fail(&self, name: &str, spared: usize, status: c_int) {
        let name = CString::new(name).unwrap();
        // SAFETY: that is the type in double.cpp, as below.
        let fail = unsafe { self.function::<extern "C" fn(*const c_char, c_int, c_int)>("double_fail") };
        fail(name.as_ptr(), spared as c_int, status);
    }

    fn calls(&self) -> BTreeMap<String, usize> {
        // SAFETY: that is the type, and the string lasts until the next call.
        let list = unsafe { CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>("double_calls")()) };
        let lines = list.to_str().unwrap().lines().filter_map(|line| line.split_once(' '));
        lines.map(|(name, count)| (name.into(), count.parse().unwrap())).collect()
    }

    fn held(&self) -> c_int {
        // SAFETY: that is the type.
        unsafe { self.function::<extern "C" fn() -> c_int>("double_held")() }
    }
}

/// Opens the second card, as threads start on the first, and runs a prompt and two tokens through offloaded experts.
fn serve() -> Result<Vec<f32>> {
    let mut program = sample_program();
    program.ops.retain(|op| matches!(op, Op::Moe(_)));
    program.ops.truncate(1);
    let (input, out) = program.moes().next().map(|moe| (moe.input, moe.out)).unwrap();
    let width = program.buffers[input.0].width;
    let config = BackendConfig {
        max_num_batched_tokens: 9,
        elastic_tokens: 0,
        sequences: 1,
        state_slots: 1,
        pages: 1,
        elastic_pages: 0,
        deterministic: false,
        experts: ExpertSettings { strategy: Strategy::Offload, cache_slots: 2, pin_limit: None, ram_bytes: 0 },
        cpu_threads: Some(1),
    };
    let device = GpuDevice::new(spillway_hip::open(1)?);
    let mut backend = device.load(Arc::new(program), &config, &Choices::default(), &|_, _| ())?;
    backend.write(input, &Vec::from_iter((0..9 * width).map(|i| (i * 5 % 17) as f32 / 8.0 - 1.0)))?;
    backend.write(out, &vec![0.0; 9 * width])?;
    for (position, rows) in [(0, 9), (9, 1), (10, 1)] {
        let sequences = vec![Sequence { rows, position, pages: vec![0], ..Sequence::default() }];
        backend.launch(&Batch { tokens: vec![Token::Id(0); rows], sequences, ..Batch::default() })?;
        backend.collect()?;
    }
    backend.read(out, 1)
}

#[test]
fn cards_are_described() {
    let _double = Double::take();
    assert_eq!((spillway_hip::device_count().unwrap(), &*spillway_hip::version().unwrap()), (2, "7.99.12345"));
    let described = [0, 1].map(|index| {
        let target = spillway_hip::open(index).unwrap().target().clone();
        let amd = target.amd.unwrap();
        (target.name, target.compiler.lines().next().unwrap().to_owned(), amd.wave, amd.tick, target.memory_bandwidth)
    });
    let instinct = "gfx90a:sramecc+:xnack-";
    assert_eq!(described[0], (instinct.into(), format!("hiprtc 7.99.12345 {instinct}"), 64, 10, 1638.4e9));
    assert_eq!(described[1], ("A double of a Radeon".into(), "hiprtc 7.99.12345 gfx1201".into(), 32, 10, 640e9));
}

#[test]
fn an_integrated_gpu_comes_last_and_its_memory_is_the_hosts() {
    let double = Double::take();
    // SAFETY: that is the type.
    unsafe { double.function::<extern "C" fn(c_int)>("double_integrate")(0) };
    let described = [0, 1].map(|index| {
        let info = GpuDevice::new(spillway_hip::open(index).unwrap()).info();
        format!("{} {} {}", info.id, info.name, info.is_unified)
    });
    assert_eq!(described, ["hip:0 A double of a Radeon false", "hip:1 gfx90a:sramecc+:xnack- true"]);
}

#[test]
fn sysfs_tells_what_a_desktop_holds_and_what_the_bios_has_set_aside() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mem_info_vram_total"), "16000\n").unwrap();
    std::fs::write(folder.path().join("mem_info_vram_used"), "3000\n").unwrap();
    for (total, is_integrated, free, is_unified) in
        [(16_000, false, 13_000, false), (16_000, true, 13_000, false), (120_000, true, 119_900, true)]
    {
        assert_eq!(
            vram::correct(folder.path(), [total - 100, total], is_integrated),
            vram::Memory { free, is_unified }
        );
    }
}

#[test]
fn a_card_that_cannot_be_had_is_unavailable_with_the_reason() {
    let double = Double::take();
    for (index, call, status, words) in [
        (2, "", 0, "there is no hip:2: ROCm sees 2 GPUs"),
        (0, "hipGetDeviceCount", 100, "ROCm sees 0 GPUs"),
        (
            0,
            "hipGetDeviceCount",
            NEW_STATUS,
            "ROCm does not start: hipGetDeviceCount failed with hipErrorUnknown (9999)",
        ),
        (1, "hipMemGetInfo", 2, "hip:1 cannot be opened: hipMemGetInfo failed with hipErrorOutOfMemory"),
    ] {
        double.fail(call, 0, status);
        let error = spillway_hip::open(index).err();
        assert!(matches!(&error, Some(Error::Unavailable { reason, .. }) if reason.contains(words)), "{error:?}");
    }
    let error = spillway_hip::open(0).unwrap().compile("\nKERNEL(broken, 32, 1, int) { no_such_name; }").unwrap_err();
    assert!(error.to_string().contains("no_such_name"), "the compiler's log is missing from {error}");
}

#[test]
fn experts_agree_with_the_reference_and_a_second_start_compiles_nothing() {
    let double = Double::take();
    for filter in
        ["hip.experts.fp8-block.wmma/cell/hybrid-evicting", "hip.experts.fp8-block.wmma/cell/offload-unpinned"]
    {
        let device = GpuDevice::new(spillway_hip::open(1).unwrap());
        double.fail("", 0, 0);
        let report = parity::run(&device, &Options { filter: Some(filter.into()), full: false }, &mut |_| ());
        assert!(report.passed(), "{report:#?}");
        assert_eq!(double.held(), 0);
    }
    let calls = double.calls();
    assert!(calls["hipGraphLaunch"] > 0 && calls["hipModuleLoadData"] > 0, "{calls:?}");
    assert!(!calls.contains_key("hiprtcCompileProgram"), "{calls:?}");
}

#[test]
fn a_graph_can_wait_for_the_host() {
    let _double = Double::take();
    let (driver, word) = (spillway_hip::open(1).unwrap(), AtomicU32::new(0));
    let stream = driver.stream().unwrap();
    driver.begin_capture(stream).unwrap();
    // SAFETY: the word outlives the graph, and the double's kernels reach any memory.
    unsafe { driver.await_word(stream, word.as_ptr() as u64, 7) }.unwrap();
    let graph = driver.end_capture(stream).unwrap();
    std::thread::scope(|scope| {
        let replay = scope.spawn(|| driver.replay(stream, graph).map(|()| word.load(Ordering::Acquire)));
        std::thread::sleep(Duration::from_millis(20));
        word.store(7, Ordering::Release);
        assert_eq!(replay.join().unwrap().unwrap(), 7);
    });
    // SAFETY: the replay has ended.
    [Resource::Graph(graph), Resource::Stream(stream)].into_iter().for_each(|it| unsafe { driver.release(it) });
}

#[test]
fn any_call_may_fail_and_is_then_named_or_harmless() {
    let double = Double::take();
    let wanted = serve().unwrap();
    double.fail("", 0, 0);
    assert_eq!(serve().unwrap(), wanted);
    let calls = double.calls();
    assert!(calls.len() >= 33, "{calls:?}");
    for (name, count) in calls {
        for spared in BTreeSet::from([0, count - 1]) {
            double.fail(&name, spared, NEW_STATUS);
            match serve() {
                // Experts that cannot be pinned are the CPU's, which rounds otherwise.
                Ok(found) => assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.05), "{name} {spared}"),
                Err(error) => assert!(error.to_string().contains("9999"), "{name} {spared}: {error}"),
            }
            let releases = ["Free", "Destroy", "Unregister", "SetDevice"].iter().any(|verb| name.contains(verb));
            assert!(double.held() <= releases.into(), "{name} {spared} left something behind");
        }
    }
}

#[test]
#[ignore = "is for ROCm's own library, which tests/run-hip gives it"]
fn rocm_has_every_function_and_says_that_a_card_is_absent() {
    let version = spillway_hip::version().unwrap();
    assert!(["6.", "7."].iter().any(|major| version.starts_with(major)) && !version.contains(".99."), "{version}");
    let error = spillway_hip::open(999).err();
    assert!(matches!(&error, Some(Error::Unavailable { reason, .. }) if reason.contains("hip:999")), "{error:?}");
}
