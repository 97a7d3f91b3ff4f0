//! How much more host memory this process may take.

use std::fs;
use std::path::Path;

use serde::Serialize;

/// Bytes, each `None` where the system does not say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct HostMemory {
    pub total: Option<u64>,
    /// The least of what the machine and each enclosing cgroup have left.
    pub free: Option<u64>,
    /// The limit of the cgroup with the least left, if that is less than the machine has.
    pub cgroup_limit: Option<u64>,
    /// What Windows can still promise, if its page files cannot grow at will. A GPU's memory counts against it too.
    #[serde(skip)]
    pub commit_left: Option<u64>,
    /// `--ram-limit`, where that is what leaves only `free`.
    #[serde(skip)]
    pub ram_limit: Option<u64>,
}

impl HostMemory {
    pub fn read() -> Self {
        #[cfg(windows)]
        if let Some(memory) = from_windows() {
            return memory;
        }
        under(Path::new("/"))
    }

    /// What a plan may have if the whole process is to stay within a limit.
    pub(crate) fn within(self, ram_limit: Option<u64>, on_gpu: bool) -> Self {
        let free = ram_limit.map(|limit| limit.saturating_sub(process_bytes(on_gpu)));
        match free.filter(|&free| self.free.is_none_or(|own| free < own)) {
            Some(_) => Self { free, ram_limit, cgroup_limit: None, ..self },
            None => self,
        }
    }
}

/// What a worker is taken to need beside its plan: its code, tokenizer and threads, and a GPU's driver and compiler.
pub fn process_bytes(on_gpu: bool) -> u64 {
    if on_gpu { 768 << 20 } else { 160 << 20 }
}

/// Windows promises memory as it is mapped, so what is free must also be left of what it can promise.
#[cfg(windows)]
fn from_windows() -> Option<HostMemory> {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the pointer is to a local that holds its own size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then(|| HostMemory {
        total: Some(status.ullTotalPhys),
        free: Some(status.ullAvailPhys.min(status.ullAvailPageFile)),
        cgroup_limit: None,
        ram_limit: None,
        commit_left: super::page_file::room(status.ullTotalPageFile.saturating_sub(status.ullTotalPhys))
            .map(|room| status.ullAvailPageFile + room),
    })
}

fn under(root: &Path) -> HostMemory {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let machine = read(&root.join("proc/meminfo"));
    let [total, free] = ["MemTotal:", "MemAvailable:"].map(|name| field(&machine, name).map(|kib| kib << 10));
    let mut memory = HostMemory { total, free, ..HostMemory::default() };
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, limits, usage, prefix, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            // Beyond `memory.high` a process is throttled to a crawl.
            [_, "", group] => ("sys/fs/cgroup", &["memory.max", "memory.high"][..], "memory.current", "", group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..], "memory.usage_in_bytes", "total_", group)
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let file = |name| read(&root.join(mount).join(group).join(name));
            let number = |name| file(name).trim().parse::<u64>().ok();
            let (Some(limit), Some(usage)) = (limits.iter().copied().filter_map(number).min(), number(usage)) else {
                continue;
            };
            // Cached files count as used, but give way.
            let stat = file("memory.stat");
            let cached = ["active_file", "inactive_file"].map(|name| field(&stat, &format!("{prefix}{name}")));
            let left = limit.saturating_sub(usage.saturating_sub(cached.into_iter().flatten().sum()));
            if memory.free.is_none_or(|free| left < free) {
                (memory.free, memory.cgroup_limit) = (Some(left), Some(limit));
            }
        }
    }
    memory
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is free, and the limit that makes it so.
    fn available_with(files: &[(&str, &str)]) -> Option<(u64, Option<u64>)> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memory = under(root.path());
        Some((memory.free?, memory.cgroup_limit))
    }

    #[test]
    fn the_tightest_limit_counts_and_cached_files_do_not() {
        let machine = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   10 kB\n");
        assert_eq!(available_with(&[]), None);
        assert_eq!(available_with(&[machine]), Some((10_240, None)));
        let v2 = [
            machine,
            ("proc/self/cgroup", "0::/pod/worker\n"),
            ("sys/fs/cgroup/pod/worker/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/worker/memory.current", "100\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2500\nactive_file 500\n"),
        ];
        assert_eq!(available_with(&v2), Some((4000, Some(5000))));
        let throttled = ("sys/fs/cgroup/pod/worker/memory.high", "700\n");
        assert_eq!(available_with(&[&v2[..], &[throttled]].concat()), Some((600, Some(700))));
        let v1 = [
            machine,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/not/mounted/here\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n"),
        ];
        assert_eq!(available_with(&v1), Some((1500, Some(3000))));
        let unlimited = ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
        assert_eq!(available_with(&[&v1[..], &[unlimited]].concat()), Some((10_240, None)));
    }
}
