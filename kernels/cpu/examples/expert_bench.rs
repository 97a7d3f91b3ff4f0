//! Times [`ExpertRunner`] on cold experts.
//!
//!     expert_bench [--gib 2] [--threads 1,8,14] [--variants avx512,avx2] [--pages huge|small] [--ms 40]
//!                  [--cases 1x1,20x4] [--busy 0] [--gap-us 0] [--format fp8-block,q4_k] [--shape 2048x512]
//!
//! A case is the experts in a call and the tokens for each. `--busy` starts threads that never rest, as other programs
//! might, and `--gap-us` spins between calls, as while a GPU runs a layer. Stalls show in the mean and the 99th
//! percentile. To confine it, run it under `taskset`.

use std::collections::HashMap;
use std::error::Error;
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use spillway_cpu::{CpuDevice, ExpertRunner, ExpertTask};
use spillway_ir::{Device, Format, Matrix, Mlp};

const CASES: &str = "1x1,2x1,3x1,5x1,20x1,20x2,20x4,20x16,100x2";

/// `count` copies of an expert's bytes.
fn copies(mlp: &Mlp, count: usize, huge: bool) -> std::io::Result<MmapMut> {
    let mut experts = MmapMut::map_anon(count * mlp.bytes())?;
    #[cfg(target_os = "linux")]
    if let Err(error) = experts.advise(if huge { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage }) {
        eprintln!("the page size is the system's default: {error}");
    }
    let bytes = mlp.matrices().map(|matrix| matrix.data.bytes()).concat();
    experts.chunks_mut(bytes.len()).for_each(|expert| expert.copy_from_slice(&bytes));
    Ok(experts)
}

fn pair(text: &str) -> Result<(usize, usize), Box<dyn Error>> {
    let (first, second) = text.split_once('x').ok_or(format!("{text} is not like 20x4"))?;
    Ok((first.parse()?, second.parse()?))
}

/// The times of calls on experts that follow each other in no order, sorted.
fn time(
    runner: &mut ExpertRunner,
    mlp: &Mlp,
    pool: &[u8],
    case: (usize, usize),
    turn: &mut usize,
    [span, gap]: [Duration; 2],
) -> Vec<f64> {
    let ((experts, tokens), count) = (case, pool.len() / mlp.bytes());
    let len = experts * tokens * mlp.up.cols;
    let mut rows: Vec<f32> = (0..2 * len + 16).map(|index| (index % 61) as f32 / 30.0 - 1.0).collect();
    let aligned = rows.as_ptr().align_offset(64);
    let (inputs, outputs) = rows[aligned..].split_at_mut(len);
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < span {
        let task = |index: usize| {
            // A step that is prime visits every expert before any comes again.
            *turn = (*turn + 1_000_003) % count;
            let (bytes, matrices) = (&pool[*turn * mlp.bytes()..], mlp.matrices());
            let views =
                [0, 1, 2].map(|part| matrices[part].view_of(&bytes[part * mlp.bytes() / 3..][..mlp.bytes() / 3]));
            ExpertTask::over(mlp, views, index * tokens..(index + 1) * tokens)
        };
        let tasks: Vec<_> = (0..experts).map(task).collect();
        let rested = Instant::now() + gap;
        while Instant::now() < rested {
            std::hint::spin_loop();
        }
        let before = Instant::now();
        runner.run(&tasks, inputs, outputs);
        times.push(before.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    times
}

fn main() -> Result<(), Box<dyn Error>> {
    let cores = std::thread::available_parallelism()?.get();
    let mut counts = vec![1, cores.div_ceil(2), cores.saturating_sub(2).max(1), cores];
    counts.sort_unstable();
    counts.dedup();
    let counts = counts.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let variants = ExpertRunner::variants().join(",");
    let defaults = [
        ("--gib", "2"),
        ("--threads", &counts),
        ("--variants", &variants),
        ("--pages", "huge"),
        ("--ms", "40"),
        ("--cases", CASES),
        ("--busy", "0"),
        ("--gap-us", "0"),
        ("--format", "fp8-block"),
        ("--shape", "2048x512"),
    ];
    let mut flags = HashMap::from(defaults.map(|(flag, value)| (flag, value.to_owned())));
    let mut arguments = std::env::args().skip(1);
    while let Some(flag) = arguments.next() {
        let value = flags.get_mut(&*flag).ok_or(format!("the flags and their defaults are {defaults:?}"))?;
        *value = arguments.next().ok_or(format!("{flag} needs a value"))?;
    }
    let span = [Duration::from_millis(flags["--ms"].parse()?), Duration::from_micros(flags["--gap-us"].parse()?)];
    let cases: Vec<_> = flags["--cases"].split(',').map(pair).collect::<Result<_, _>>()?;
    let (width, intermediate) = pair(&flags["--shape"])?;
    for _ in 0..flags["--busy"].parse()? {
        std::thread::spawn(|| {
            loop {
                std::hint::black_box(());
            }
        });
    }

    let default = ExpertRunner::new(None, None)?;
    println!("by default: {} on {} threads", default.variant(), default.threads());
    if let Some(rates) = CpuDevice::open(Some(default.threads()))?.bandwidths() {
        println!("those threads read memory at {:.1} GB/s", rates.memory / 1e9);
    }
    drop(default);
    println!("format    variant     threads experts tokens   best µs median µs   mean µs    p99 µs  median GB/s");
    for name in flags["--format"].split(',') {
        let format = *Format::ALL.iter().find(|format| format.name() == name).ok_or(format!("{name} is no format"))?;
        if [width, intermediate].iter().any(|&size| size == 0 || !size.is_multiple_of(format.block_cols())) {
            return Err(format!("{name} takes sizes that are multiples of {}", format.block_cols()).into());
        }
        let [gate, up] = [1, 2].map(|seed| Matrix::random(format, intermediate, width, seed));
        let mlp = Mlp::new(gate, up, Matrix::random(format, width, intermediate, 3));
        let count = (flags["--gib"].parse::<f64>()? * f64::from(1 << 30)) as usize / mlp.bytes();
        let (pool, mut turn) = (copies(&mlp, count.max(1), flags["--pages"] == "huge")?, 0);
        for variant in ExpertRunner::variants()
            .into_iter()
            .filter(|variant| flags["--variants"].split(',').any(|name| name == *variant))
        {
            for threads in flags["--threads"].split(',') {
                let mut runner = ExpertRunner::with_variant(Some(threads.parse()?), variant)?;
                runner.set_busy_wait(true);
                let mut report = |label: &str, pool: &[u8], case: (usize, usize)| {
                    let (times, (experts, tokens)) = (time(&mut runner, &mlp, pool, case, &mut turn, span), case);
                    let [best, median, slow] = [0, 50, 99].map(|percent| times[times.len() * percent / 100]);
                    let mean = times.iter().sum::<f64>() / times.len() as f64;
                    let rate = (experts * mlp.bytes()) as f64 / median / 1e3;
                    print!("{name:9} {variant:11} {threads:>7} {experts:7} {tokens:6} ");
                    println!("{best:9.1} {median:9.1} {mean:9.1} {slow:9.1} {rate:12.1}{label}");
                };
                report("  (the same expert, from cache)", &pool[..mlp.bytes()], (1, 1));
                cases.iter().for_each(|&case| report("", &pool, case));
            }
        }
    }
    Ok(())
}
