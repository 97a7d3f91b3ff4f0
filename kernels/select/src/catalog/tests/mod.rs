pub mod dry;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::Device;
use spillway_ir::Format::{F32, Fp8Block, Mxfp4, Nvfp4, Q4K, Q8_0};

use self::dry::DryRunDriver;
use super::*;
use crate::parity::cases;
use crate::selection::{fastest, timer};

const TARGETS: &str = "sm_60 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90 sm_120";
/// One of each size that a weight has in shared memory.
const KINDS: [Format; 4] = [F32, Bf16, Fp8Block, Q4K];

fn card(name: &str) -> Architecture {
    name.parse().unwrap()
}

/// The variable `TARGETS` may name fewer.
fn targets() -> Vec<Architecture> {
    std::env::var("TARGETS").unwrap_or(TARGETS.into()).split(' ').map(card).collect()
}

/// The most dynamic shared memory that each file's kernels are launched with, by every candidate.
fn launches(card: Architecture, programs: &[Program]) -> BTreeMap<String, usize> {
    let driver = Arc::new(DryRunDriver::new(card.target(MULTIPROCESSORS[0])));
    let device = GpuDevice::new(driver.clone());
    for program in programs {
        for way in ways(&driver.target, program) {
            let mut backend = device.load(program.clone().into(), &CONFIG, &way, &|_, _| ()).unwrap();
            for batch in timer::batches(program) {
                backend.launch(&batch).and_then(|()| backend.collect()).unwrap();
            }
        }
    }
    driver.shared.lock().unwrap().clone()
}

/// Compiles to machine code, and holds each kernel's shared memory, with that of its launches, against the card's.
fn compile_within_limit(card: Architecture, specs: &[&Spec], dynamic: &BTreeMap<String, usize>, options: &[&str]) {
    let nvrtc = Nvrtc::open(card.number, i32::MAX).expect("tests/run installs NVRTC");
    specs.par_iter().for_each(|spec| {
        println!("{card} {spec}");
        let log =
            nvrtc.resources(&spec.source().unwrap(), options).unwrap_or_else(|error| panic!("{card} {spec}: {error}"));
        assert!(log.contains(&format!("for '{card}")) && log.contains(" registers"), "{card} {spec}: {log}");
        let fixed =
            log.split_once(" bytes smem").map_or(0, |(head, _)| head.rsplit(' ').next().unwrap().parse().unwrap());
        // Only a cache of experts or an image launches these, and they take no more.
        let unlaunched = [
            "moe/mailbox_handshake.cu",
            "moe/elastic_kv_resize.cu",
            "moe/cpu_dispatch.cu",
            "moe/expert_prefetch_plan.cu",
            "moe/expert_prefetch_copy.cu",
            "vision/image_embed.cu",
        ]
        .contains(&spec.file())
        .then_some(0);
        let dynamic = dynamic.get(spec.file()).copied().or(unlaunched).unwrap_or_else(|| panic!("{spec} never ran"));
        assert!(fixed + dynamic <= card.shared_memory, "{card} {spec}: {fixed} + {dynamic} bytes of shared memory");
    });
}

/// Each file in one of its forms, and each decoder in the smallest kernels that have it. Optimizing takes much longer
/// and shows no further instruction or shared memory, so it is done only with `OPTIMIZE=1`.
#[test]
fn every_source_and_decoder_compiles_for_every_target_within_its_shared_memory() {
    let options: &[_] = if std::env::var_os("OPTIMIZE").is_some() { &[] } else { &["--Ofast-compile=max"] };
    let (kinds, all) = (programs(&KINDS), programs(Format::ALL));
    let mut files = BTreeSet::new();
    for (turn, card) in TARGETS.split(' ').map(card).enumerate() {
        let (specs, mut by_file) = (kernels(card, &kinds), BTreeMap::<_, Vec<_>>::new());
        specs.iter().for_each(|spec| by_file.entry(spec.file()).or_default().push(spec));
        // Where fixed shared memory depends on the shape, the first has the most. Elsewhere targets take turns.
        let varies = |file: &str| file.starts_with("gemm/") || file == "attention/flash_attention.cu";
        let sample = by_file.iter().map(|(file, forms)| forms[if varies(file) { 5 * turn % forms.len() } else { 0 }]);

        let pairs = Format::ALL.iter().filter(|format| format.block_cols() == 1);
        let pairs = Vec::from_iter(pairs.map(|format| format!("gemm/gemv.cu {} GLU=0 TILES=1", format.name())));
        let decoders = kernels(card, &all);
        let decoders =
            decoders.iter().filter(|spec| spec.file() == "embedding/embedding.cu" || pairs.contains(&spec.to_string()));
        let decoders = Vec::from_iter(decoders);
        assert_eq!(decoders.len(), Format::ALL.len() + if card.number >= 80 { pairs.len() } else { 0 });

        let chosen: HashSet<_> = sample.chain(decoders).filter(|_| targets().contains(&card)).collect();
        compile_within_limit(card, &Vec::from_iter(chosen), &launches(card, &kinds), options);
        files.extend(by_file.into_keys().map(String::from));
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../gpu/csrc");
    let entries = |folder: &Path| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = entries(&root).flat_map(|folder| entries(&folder));
    let names = paths.map(|path| path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/"));
    assert_eq!(files, names.filter(|name| name.ends_with(".cu")).collect());
}

/// `TARGETS='sm_86 sm_120' cargo test -p spillway-kernels --lib whole_catalog -- --ignored`
#[test]
#[ignore = "takes about four minutes of CPU time for each target with tensor cores"]
fn the_whole_catalog_compiles() {
    let programs = programs(Format::ALL);
    for card in targets() {
        compile_within_limit(card, &Vec::from_iter(&kernels(card, &programs)), &launches(card, &programs), &[]);
    }
}

/// The sizes that kernels are compiled for, as in the configurations of Qwen3.6-35B-A3B, Qwen3-30B-A3B, gpt-oss-20b and
/// Qwen3.8-Flash-Next.
fn published() -> impl Iterator<Item = Op> {
    let noise = &mut Noise::new(1);
    let mut ops = vec![
        Op::Attention(noise.attention([16, 2, 256, 64], true, true)),
        Op::GatedDelta(noise.gated_delta([16, 32, 128, 128], 4)),
        Op::Moe(noise.moe(Fp8Block, [2048, 512, 8, 256], Some(512))),
        Op::Linear(noise.linear(&[(Fp8Block, 4224), (Bf16, 32)], 2048, false, None)),
        Op::Attention(noise.attention([32, 4, 128, 128], false, true)),
        Op::Moe(noise.moe(Q4K, [2048, 768, 8, 128], None)),
        noise.windowed([64, 8, 64], Some(128), true),
        Op::Moe(noise.moe(Mxfp4, [2880, 64, 4, 32], None)),
        Op::Attention(noise.sparse([24, 2, 256, 64], [4, 128, 4, 512])),
        Op::Moe(noise.moe(Nvfp4, [2560, 640, 10, 512], Some(640))),
        Op::HyperPost(HyperPost { input: Buf::UNSET, width: 2560, streams: 4, gates: None, out: Buf::UNSET }),
        Op::NgramGate(noise.ngram_gate([4, 2560, 4, 3])),
    ];
    ops.extend([[Bf16; 2], [Q4K, Q8_0]].map(|formats| Op::HyperPre(noise.hyper_pre(formats, [4, 2560, 320], true))));
    ops.into_iter()
}

#[test]
fn a_bundle_has_portable_kernels_for_any_shape_and_fast_ones_for_published_shapes() {
    let contents = contents(&Architecture::KNOWN, Format::ALL);
    let published = Vec::from_iter(published().map(alone).chain([crate::device_query::sample_program()]).map(Arc::new));
    let odd = Vec::from_iter(cases::quick().into_iter().map(|case| case.program));
    // A P100, a V100, a T4, an RTX 3060, an H100 and an RTX 5090.
    for (card, multiprocessors) in [
        (card("sm_60"), 56),
        (card("sm_70"), 80),
        (card("sm_75"), 40),
        (card("sm_86"), 28),
        (card("sm_90"), 132),
        (card("sm_120"), 170),
    ] {
        let target = card.target(multiprocessors);
        let device = GpuDevice::new(Arc::new(DryRunDriver::new(target.clone())));
        let portable = odd.iter().map(|program| (program, Choices::default()));
        for (program, choices) in published.iter().map(|program| (program, fastest(&device, program))).chain(portable) {
            for spec in aot::kernels(&target, program, &CONFIG, &choices) {
                let has = |generation| contents.contains_key(&(generation, spec.to_string()));
                assert!(card.generations().any(has) || has(EVERY_GENERATION), "{card} lacks {spec}");
            }
        }
    }
    for ((generation, name), (_, warpgroups)) in &contents {
        assert_eq!(*warpgroups, name.contains("_wgmma.cu") || name.contains("_tma.cu"), "{name}");
        // Its code for the oldest cards does not wait for the kernel before it.
        assert!(*generation != EVERY_GENERATION || name.starts_with("gemm/gemm_portable.cu"), "{name}");
    }
}

#[test]
fn only_code_for_cards_that_overlap_kernels_waits_for_the_one_before() {
    let hopper = || Nvrtc::open(90, i32::MAX).unwrap();
    let source = Spec::new("platform/table_copy.cu").source().unwrap();
    for card in ["sm_60", "sm_75", "sm_86", "sm_120"].map(card) {
        let generation = card.generation().unwrap();
        let ptx = String::from_utf8(hopper().ptx(&source, generation, false).unwrap()).unwrap();
        assert!(ptx.contains(&format!(".target sm_{generation}\n")) && ptx.ends_with('\0'));
        assert_eq!(ptx.contains("griddepcontrol.wait"), card.overlaps_kernels());
        let [forced, own] = [hopper().limited_to(card), hopper()];
        assert_eq!(forced.compile(&source).unwrap() == own.compile(&source).unwrap(), card.overlaps_kernels());
        assert_eq!(forced.identity() == own.identity(), card.overlaps_kernels());
    }
}

/// NVRTC 12.9 ends the process on this kernel unless its source is mended.
#[test]
fn a_block_format_matmul_is_optimized_for_blackwell() {
    let specs = kernels(card("sm_120"), &[alone(ffn(Q4K, Q4K, 256))]);
    let spec = specs.iter().find(|spec| spec.to_string().starts_with("gemm/gemm_mma.cu q4_k GLU=0")).unwrap();
    let code = Nvrtc::open(120, i32::MAX).unwrap().compile(&spec.source().unwrap()).unwrap();
    assert!(code.starts_with(b"\x7fELF"));
}
