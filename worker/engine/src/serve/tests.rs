//! Recovery from failed steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use spillway_ir::{
    BackendConfig, Batch, Buf, Candidate, Choices, Device, DeviceInfo, Embed, ExpertSettings, Footprint, Format,
    Matrix, Norm, Op, Precision, Program, Progress, Sample, SampledToken, Strategy, Token,
};
use spillway_kernels::Reference;
use spillway_proto::{Admit, Health, Request, change};
use tokio::sync::mpsc::channel;

use super::*;

/// Prompts that make a step fail, and panic.
const FAILS: u32 = 2;
const PANICS: u32 = 3;

/// The reference, but for those prompts. It can be loaded only so many times.
struct Fragile(AtomicUsize);

struct FragileBackend(Box<dyn Backend>);

impl Device for Fragile {
    fn info(&self) -> DeviceInfo {
        Reference.info()
    }

    fn candidates(&self, op: &Op) -> Vec<Candidate> {
        Reference.candidates(op)
    }

    fn footprint(&self, program: &Program, backend_config: &BackendConfig) -> Footprint {
        Reference.footprint(program, backend_config)
    }

    fn load(
        &self,
        program: Arc<Program>,
        backend_config: &BackendConfig,
        choices: &Choices,
        p: Progress,
    ) -> Result<Box<dyn Backend>> {
        if self.0.fetch_sub(1, Ordering::Relaxed) == 0 {
            return Err(Error::Failed("the GPU is gone".into()));
        }
        Ok(Box::new(FragileBackend(Reference.load(program, backend_config, choices, p)?)))
    }
}

impl Backend for FragileBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        match batch.tokens[0] {
            Token::Id(FAILS) => Err(Error::Failed("illegal address".into())),
            Token::Id(PANICS) => panic!("out of bounds"),
            _ => self.0.launch(batch),
        }
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        self.0.collect()
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.0.write(buf, values)
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        self.0.read(buf, rows)
    }
}

fn setup(loads: usize) -> Setup {
    let mut program = Program::default();
    let (wide, operand) = (program.buffer(1, Precision::F32), program.buffer(1, Precision::Bf16));
    let table = Matrix::new(Format::F32, 4, 1, vec![0; 16].into(), [].into()).unwrap();
    program.ops = vec![
        Op::Embed(Embed { table: table.clone(), scale: 1.0, out: wide }),
        Op::Norm(Norm { input: wide, weight: [1.0].into(), eps: 1.0, out: operand }),
        Op::Sample(Sample::new(operand, table, 4)),
    ];
    let experts = ExpertSettings { strategy: Strategy::Resident, cache_slots: 0, pin_limit: None, ram_bytes: 0 };
    let backend_config = BackendConfig {
        max_num_batched_tokens: 4,
        elastic_tokens: 0,
        sequences: 1,
        state_slots: 1,
        pages: 1,
        elastic_pages: 0,
        deterministic: false,
        experts,
        cpu_threads: None,
    };
    Setup {
        device: Box::new(Fragile(loads.into())),
        program: Arc::new(program),
        choices: Choices::default(),
        shared_plan: None,
        prefix_cache_ram: 0,
        files: Arc::default(),
        mapped: MappedFiles::default(),
        precision_warning: None,
        limits: Limits {
            vision: None,
            backend_config,
            prefill_tokens: 4,
            context: 64,
            vocabulary: 4,
            unpadded_vocab: 4,
            recurrent: false,
            windows: Vec::new(),
            reuses_prefixes: true,
            drafting: Default::default(),
            stages: 1,
        },
        compiler: GrammarCompiler::start(Vec::new(), 4).unwrap(),
        degraded: Vec::new(),
    }
}

/// Sends each one-token prompt on a stream of its own. Returns which were answered, and how serving ended.
fn serve_prompts(loads: usize, prompts: &[u32], status: &Status) -> (Vec<bool>, std::result::Result<(), Failure>) {
    let (sessions, mut queue) = channel(1);
    thread::scope(|scope| {
        let device = scope.spawn(move || {
            let setup = setup(loads);
            let Setup { device, program, limits, choices, files, .. } = &setup;
            let backend = startup::load(&**device, program, &limits.backend_config, choices, files, None, status)?;
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            serve(&setup, (backend, None), status, runtime.handle(), &mut queue)
        });
        let answered = prompts.iter().map(|&prompt| {
            let ((changes, receiver), (reports, mut received)) = (channel(1), channel(1));
            let request = Some(Request { prompt: vec![prompt], max_tokens: 1, ..Default::default() });
            let kind = Some(change::Kind::Admit(Admit { request, ..Default::default() }));
            changes.blocking_send(Change { number: 1, kind }).unwrap();
            sessions.blocking_send(Session { changes: receiver, reports, metadata: status.metadata() }).unwrap();
            received.blocking_recv().is_some()
        });
        let answered = answered.collect();
        drop(sessions);
        (answered, device.join().unwrap())
    })
}

#[test]
fn a_failed_step_ends_the_stream_and_the_worker_recovers() {
    let status = Status::new("w".into(), "cpu".into());
    let (answered, result) = serve_prompts(9, &[1, FAILS, 1, PANICS, 1], &status);
    assert_eq!(answered, [true, false, true, false, true]);
    result.unwrap();
    let status = status.watch().borrow().clone();
    assert_eq!(status.health(), Health::Ok);
    assert_eq!(status.warnings, ["the model was loaded again after a step failed: internal error: out of bounds"]);
}

#[test]
fn a_device_that_keeps_failing_is_rested_and_one_that_does_not_load_is_tried_again() {
    let status = Status::new("w".into(), "cpu".into());
    let Failure { error, retry } = serve_prompts(9, &[FAILS; 5], &status).1.unwrap_err();
    let error = error.to_string();
    assert!(
        error.contains("5 times") && error.contains("illegal address") && matches!(retry, Retry::AfterRest),
        "{error}"
    );
    serve_prompts(9, &[FAILS, FAILS, FAILS, FAILS, 1, FAILS], &status).1.unwrap();
    let Failure { error, retry } = serve_prompts(1, &[FAILS], &status).1.unwrap_err();
    let error = error.to_string();
    assert!(error.contains("illegal address") && error.contains("the GPU is gone"), "{error}");
    assert!(matches!(retry, Retry::Backoff));
}
