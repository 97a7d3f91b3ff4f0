//! CPU affinity and NUMA: the cores and nodes that the process may use, and how threads and weights are spread over
//! them.

use std::thread;

/// Physical cores, as far as affinity and the cgroup's quota allow.
pub fn usable_cores() -> usize {
    let physical = system::cores().map_or_else(num_cpus::get_physical, |cores| cores.len());
    thread::available_parallelism().map_or(1, usize::from).min(physical).max(1)
}

/// For each thread of a pool, the hardware threads to keep it on. Empty ones leave a thread free.
pub fn affinities(threads: usize) -> Vec<Vec<usize>> {
    partition_cores(&system::cores().unwrap_or_default(), threads)
}

/// Gives each thread its own run of cores. With cores to spare a run has several, so that the system can still part
/// the threads of two pools.
fn partition_cores(cores: &[Vec<usize>], threads: usize) -> Vec<Vec<usize>> {
    let run = |thread: usize| cores[cores.len() * thread / threads..cores.len() * (thread + 1) / threads].concat();
    (0..threads).map(|thread| if threads <= cores.len() { run(thread) } else { Vec::new() }).collect()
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
    let cores = system::cores().unwrap_or_default().into_iter();
    let cores: Vec<_> = cores.map(|core| (core.first().and_then(|&cpu| system::node(cpu)), core)).collect();
    divide(&cores, usable_cores(), replicas, stages)
}

/// Each replica gets a run of the cores, which come with their nodes. Its stages divide the nodes of that run. Those on
/// one node have all its cores in common, since they take turns at a request.
fn divide(cores: &[(Option<usize>, Vec<usize>)], usable: usize, replicas: usize, stages: usize) -> Vec<CoreShare> {
    let allowance = (usable / replicas).max(1);
    let share = |worker: usize| {
        if cores.len() < replicas {
            return CoreShare { cpus: Vec::new(), cores: allowance };
        }
        let (replica, stage) = (worker / stages, worker % stages);
        let run = &cores[cores.len() * replica / replicas..cores.len() * (replica + 1) / replicas];
        let nodes: Vec<_> = run.chunk_by(|a, b| a.0 == b.0).collect();
        // A run that only reaches into a node is no reason to leave a stage with that sliver.
        let even = nodes.iter().all(|node| node.len() == nodes[0].len());
        let first = nodes.len() * stage / stages;
        let own =
            if even { nodes[first..(nodes.len() * (stage + 1) / stages).max(first + 1)].concat() } else { run.into() };
        CoreShare { cores: allowance.min(own.len()), cpus: own.into_iter().flat_map(|(_, core)| core).collect() }
    };
    (0..replicas * stages).map(share).collect()
}

pub use system::{pin, spread_over_nodes};

#[cfg(target_os = "linux")]
mod system {
    use std::collections::BTreeMap;
    use std::fs;

    fn allowed() -> Option<Vec<usize>> {
        // SAFETY: a set is plain bits, and the call is given its size.
        let set = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0).then_some(set)?
        };
        // SAFETY: every number is within the set.
        Some((0..8 * size_of_val(&set)).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) }).collect())
    }

    pub fn node(cpu: usize) -> Option<usize> {
        let mut entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
        entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
    }

    /// The hardware threads that this thread may run on, grouped by core, with each node's cores together.
    pub fn cores() -> Option<Vec<Vec<usize>>> {
        let mut cores = BTreeMap::<_, Vec<usize>>::new();
        for cpu in allowed()? {
            let siblings = fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()?;
            cores.entry((node(cpu), siblings)).or_default().push(cpu);
        }
        Some(cores.into_values().collect())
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
    pub fn cores() -> Option<Vec<Vec<usize>>> {
        None
    }

    pub fn node(_: usize) -> Option<usize> {
        None
    }

    pub fn pin(_: &[usize]) {}

    pub fn spread_over_nodes(_: &mut [u8]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_get_whole_cores_of_their_own_or_stay_free() {
        let cores: Vec<_> = (0..5).map(|core| vec![core, core + 5]).collect();
        assert_eq!(partition_cores(&cores, 2), [vec![0, 5, 1, 6], vec![2, 7, 3, 8, 4, 9]]);
        assert_eq!(partition_cores(&cores, 5), cores);
        assert!(partition_cores(&cores, 6).iter().chain(&partition_cores(&[], 2)).all(Vec::is_empty));
    }

    #[test]
    fn replicas_divide_the_cores_and_their_stages_the_nodes() {
        let machine: Vec<_> = (0..8).map(|core| (Some(core / 4), vec![core])).collect();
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
        let pinned = thread::scope(|scope| scope.spawn(|| (pin(&affinity), system::cores()).1).join().unwrap());
        assert_eq!(pinned, Some(vec![affinity]));
    }
}
