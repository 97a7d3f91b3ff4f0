//! What the operating system says of this machine. Nothing here names the machine or its user.

use std::{env, fs, thread};

use spillway_kernels::device_query::Facts;

/// Those that the CPU's kernels use, as Linux spells them.
const FEATURES: [&str; 6] = ["avx", "fma", "f16c", "amx", "asimd", "sve"];
/// The only variables whose values are shown.
const VARIABLES: [&str; 5] =
    ["CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "SPILLWAY_CUDA_TARGET", "SPILLWAY_NVRTC"];

pub fn facts() -> Facts {
    let release = after("/etc/os-release", "PRETTY_NAME=").map(|name| name.trim_matches('"').to_owned());
    let os = [release, Some(env::consts::OS.into()), crate::os::release(), Some(env::consts::ARCH.into())];
    let features = after("/proc/cpuinfo", "flags").or_else(|| after("/proc/cpuinfo", "Features")).map(|flags| {
        let used = flags.split_whitespace().filter(|flag| FEATURES.iter().any(|start| flag.starts_with(start)));
        used.collect::<Vec<_>>().join(" ")
    });
    let locked = after("/proc/self/limits", "Max locked memory").and_then(|limits| {
        let soft = limits.split_whitespace().next()?;
        Some(soft.parse().map_or(soft.into(), spillway_worker::size))
    });
    let huge_pages = after("/sys/kernel/mm/transparent_hugepage/enabled", "");
    let set = VARIABLES.iter().filter_map(|name| Some(format!("{name}={:?}", env::var_os(name)?)));
    let facts = [
        ("OS", Some(os.into_iter().flatten().collect::<Vec<_>>().join(", "))),
        ("CPU features", features.or_else(detected_features)),
        ("CPU threads", thread::available_parallelism().ok().map(|n| format!("{n}, within affinity and cgroup quota"))),
        ("NUMA nodes", after("/sys/devices/system/node/online", "")),
        ("huge pages", huge_pages.and_then(|modes| Some(modes.split(['[', ']']).nth(1)?.to_owned()))),
        ("locked memory limit", locked),
        ("variables", Some(set.collect::<Vec<_>>().join(" ")).filter(|set| !set.is_empty())),
        ("NVIDIA kernel module", after("/proc/driver/nvidia/version", "NVRM version:").and_then(|line| version(&line))),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// For a system that does not list them.
fn detected_features() -> Option<String> {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! detected {
            ($($name:tt),*) => { [$(is_x86_feature_detected!($name).then_some($name)),*] };
        }
        let found = detected!("avx", "avx2", "fma", "f16c", "avx512f", "avx512vbmi", "avx512vnni", "avx512bf16");
        Some(Vec::from_iter(found.into_iter().flatten()).join(" "))
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// The rest of a file's first line with this start.
fn after(path: &str, start: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix(start))?.trim().to_owned())
}

/// The line goes on to say who built the module, and where.
fn version(line: &str) -> Option<String> {
    let is_version = |word: &&str| word.contains('.') && word.chars().all(|c| c == '.' || c.is_ascii_digit());
    line.split_whitespace().find(is_version).map(String::from)
}
