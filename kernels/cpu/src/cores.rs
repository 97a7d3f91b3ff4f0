//! CPU affinity and NUMA: the cores and nodes that the process may use, and how threads and weights are spread over
//! them.

use std::thread;

/// Physical cores, as far as affinity and the cgroup's quota allow.
pub fn usable_cores() -> usize {
    let physical = system::cores().map_or_else(num_cpus::get_physical, |cores| cores.len());
    thread::available_parallelism().map_or(1, usize::from).min(physical).max(1)
}

/// A physical core. They sort by node, with performance cores first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Core {
    node: Option<usize>,
    is_efficiency_core: bool,
    /// Its hardware threads.
    cpus: Vec<usize>,
}

/// For each thread of a pool, the hardware threads to keep it on. Empty ones leave a thread free.
pub fn affinities(threads: usize) -> Vec<Vec<usize>> {
    partition_cores(&system::cores().unwrap_or_default(), threads)
}

/// Gives each thread its own run of cores. With cores to spare a run has several, so that the system can still part
/// the threads of two pools. Only threads beyond the performance cores get efficiency cores.
fn partition_cores(cores: &[Core], threads: usize) -> Vec<Vec<usize>> {
    let (slow, mut cores): (Vec<_>, Vec<_>) = cores.iter().partition(|core| core.is_efficiency_core);
    cores.extend(slow.into_iter().take(threads.saturating_sub(cores.len())));
    let run = |thread| part(&cores, thread, threads).iter().flat_map(|core| core.cpus.clone()).collect();
    (0..threads).map(|thread| if threads <= cores.len() { run(thread) } else { Vec::new() }).collect()
}

fn part<T>(all: &[T], index: usize, parts: usize) -> &[T] {
    &all[all.len() * index / parts..all.len() * (index + 1) / parts]
}

/// A worker's part of the machine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CoreShare {
    /// The hardware threads to keep it on. None leaves it free.
    pub cpus: Vec<usize>,
    /// How many cores it may keep busy, which a cgroup's quota can make fewer than those.
    pub cores: usize,
}

/// Divides the machine between replicas, and gives a share for each of their stages, replica after replica.
pub fn divide_cores(replicas: usize, stages: usize) -> Vec<CoreShare> {
    divide(&system::cores().unwrap_or_default(), usable_cores(), replicas, stages)
}

/// Each replica gets a run of the cores of each kind. Its stages divide the nodes of that run. Those on one node have all
/// its cores in common, since they take turns at a request.
fn divide(cores: &[Core], usable: usize, replicas: usize, stages: usize) -> Vec<CoreShare> {
    let allowance = (usable / replicas).max(1);
    let (slow, fast): (Vec<_>, Vec<_>) = cores.iter().partition(|core| core.is_efficiency_core);
    let share = |worker: usize| {
        if fast.len().max(slow.len()) < replicas {
            return CoreShare { cpus: Vec::new(), cores: allowance };
        }
        let (replica, stage) = (worker / stages, worker % stages);
        let run = [part(&fast, replica, replicas), part(&slow, replica, replicas)].concat();
        let nodes: Vec<_> = run.chunk_by(|a, b| a.node == b.node).collect();
        // A run that only reaches into a node is no reason to leave a stage with that sliver.
        let even = nodes.iter().all(|node| node.len() == nodes[0].len());
        let first = nodes.len() * stage / stages;
        let own =
            if even { nodes[first..(nodes.len() * (stage + 1) / stages).max(first + 1)].concat() } else { run.clone() };
        CoreShare {
            cores: allowance.min(own.len()),
            cpus: own.into_iter().flat_map(|core| core.cpus.clone()).collect(),
        }
    };
    (0..replicas * stages).map(share).collect()
}

pub use system::{pin, spread_over_nodes};

#[cfg(target_os = "linux")]
mod system {
    use std::collections::BTreeMap;
    use std::fs;

    use super::Core;

    fn allowed() -> Option<Vec<usize>> {
        // SAFETY: a set is plain bits, and the call is given its size.
        let set = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0).then_some(set)?
        };
        // SAFETY: every number is within the set.
        Some((0..8 * size_of_val(&set)).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) }).collect())
    }

    fn node(cpu: usize) -> Option<usize> {
        let mut entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
        entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
    }

    /// The cores that this thread may run on, in order.
    pub(super) fn cores() -> Option<Vec<Core>> {
        let efficiency_cpus = fs::read_to_string("/sys/devices/cpu_atom/cpus").unwrap_or_default();
        let mut cores = BTreeMap::new();
        for cpu in allowed()? {
            let siblings = fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()?;
            let core = Core { node: node(cpu), is_efficiency_core: lists(&efficiency_cpus, cpu), cpus: Vec::new() };
            cores.entry((core.node, siblings)).or_insert(core).cpus.push(cpu);
        }
        let mut cores = Vec::from_iter(cores.into_values());
        cores.sort();
        Some(cores)
    }

    /// Whether a list such as `0,16-23` has this number.
    pub(super) fn lists(list: &str, cpu: usize) -> bool {
        let ranges = list.trim().split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
        ranges
            .filter_map(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?))
            .any(|range| range.contains(&cpu))
    }

    /// Keeps the calling thread on these hardware threads. Where the system declines, it stays free.
    pub fn pin(cpus: &[usize]) {
        // SAFETY: a set is plain bits, the numbers are within it, and the call is given its size.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            cpus.iter()
                .filter(|&&cpu| cpu < 8 * size_of::<libc::cpu_set_t>())
                .for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }

    /// Has untouched, page-aligned memory come in turn from each node whose cores the process may use, so that all
    /// their memory channels serve it. A policy that the process was started with is left to rule.
    pub fn spread_over_nodes(bytes: &mut [u8]) {
        let nodes = allowed().unwrap_or_default().into_iter().filter_map(node).filter(|&node| node < 64);
        let (mask, mut policy) = (nodes.fold(0u64, |mask, node| mask | 1 << node), libc::MPOL_DEFAULT);
        // SAFETY: the pointers are to locals of the sizes given, and a policy leaves the range's contents alone.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, 0usize, 0usize);
            if mask.count_ones() > 1 && policy == libc::MPOL_DEFAULT {
                let (start, len) = (bytes.as_mut_ptr(), bytes.len());
                libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_INTERLEAVE, &raw const mask, 65usize, 0usize);
            }
        }
    }
}

#[cfg(windows)]
#[path = "cores_windows.rs"]
mod system;

#[cfg(not(any(target_os = "linux", windows)))]
mod system {
    pub(super) fn cores() -> Option<Vec<super::Core>> {
        None
    }

    pub fn pin(_: &[usize]) {}

    pub fn spread_over_nodes(_: &mut [u8]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn core(node: usize, is_efficiency_core: bool, cpus: &[usize]) -> Core {
        Core { node: Some(node), is_efficiency_core, cpus: cpus.into() }
    }

    #[test]
    fn performance_cores_are_taken_first_and_shared_fairly() {
        // A Core i9-13900K.
        let fast = (0..8).map(|number| core(0, false, &[2 * number, 2 * number + 1]));
        let cores = Vec::from_iter(fast.chain((16..32).map(|cpu| core(0, true, &[cpu]))));
        for (threads, cpus) in [(3, 16), (8, 16), (9, 17), (22, 30)] {
            assert_eq!(partition_cores(&cores, threads).concat(), Vec::from_iter(0..cpus));
        }
        assert_eq!(divide(&cores, 24, 2, 1)[1].cpus, Vec::from_iter((8..16).chain(24..32)));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_cpu_list_has_ranges_and_single_numbers() {
        assert_eq!(Vec::from_iter((0..20).filter(|&cpu| system::lists("2,16-18\n", cpu))), [2, 16, 17, 18]);
        assert!(!system::lists("", 0));
    }

    #[test]
    fn threads_get_whole_cores_of_their_own_or_stay_free() {
        let cores: Vec<_> = (0..5).map(|number| core(0, false, &[number, number + 5])).collect();
        assert_eq!(partition_cores(&cores, 2), [vec![0, 5, 1, 6], vec![2, 7, 3, 8, 4, 9]]);
        assert_eq!(partition_cores(&cores, 5), Vec::from_iter(cores.iter().map(|core| core.cpus.clone())));
        assert!(partition_cores(&cores, 6).iter().chain(&partition_cores(&[], 2)).all(Vec::is_empty));
    }

    #[test]
    fn replicas_divide_the_cores_and_their_stages_the_nodes() {
        let machine: Vec<_> = (0..8).map(|number| core(number / 4, false, &[number])).collect();
        let shares = |cores: usize, usable, replicas, stages| -> Vec<_> {
            let shares = divide(&machine[..cores], usable, replicas, stages).into_iter();
            shares
                .map(|CoreShare { cpus, cores }| (cpus.iter().map(usize::to_string).collect::<String>(), cores))
                .collect()
        };
        let expect = |found: Vec<(String, usize)>, cpus: &str, cores: &[usize]| {
            assert_eq!(
                found.into_iter().unzip(),
                (cpus.split(' ').map(String::from).collect::<Vec<_>>(), cores.to_vec())
            );
        };
        expect(shares(8, 8, 4, 1), "01 23 45 67", &[2; 4]);
        expect(shares(8, 8, 3, 1), "01 234 567", &[2; 3]);
        expect(shares(8, 8, 1, 2), "0123 4567", &[4; 2]);
        expect(shares(8, 8, 1, 3), "0123 0123 4567", &[4; 3]);
        expect(shares(8, 8, 2, 2), "0123 0123 4567 4567", &[4; 4]);
        expect(shares(5, 5, 1, 2), "01234 01234", &[5; 2]);
        expect(shares(8, 3, 2, 1), "0123 4567", &[1; 2]);
        expect(shares(1, 1, 2, 1), " ", &[1; 2]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_pinned_thread_may_use_only_its_affinity() {
        let Some(affinity) = system::cores().and_then(|mut cores| cores.pop()) else { return };
        let pinned = thread::scope(|scope| scope.spawn(|| (pin(&affinity.cpus), system::cores()).1).join().unwrap());
        assert_eq!(pinned, Some(vec![affinity]));
    }
}
