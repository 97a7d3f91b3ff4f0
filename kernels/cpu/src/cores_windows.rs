//! Cores as Windows tells them. Beyond 64 hardware threads it cuts a machine into groups, and threads then stay free.

use std::collections::BTreeMap;
use std::ptr::null_mut;

use windows_sys::Win32::System::SystemInformation::{GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION as Record};
use windows_sys::Win32::System::Threading::{
    GetActiveProcessorGroupCount, GetCurrentProcess, GetCurrentThread, GetProcessAffinityMask, SetThreadAffinityMask,
};

use super::Core;

const GROUP: usize = usize::BITS as usize;

/// The cores that this process may run on, in order.
pub(super) fn cores() -> Option<Vec<Core>> {
    let (mut len, mut allowed, mut all) = (0, 0usize, 0);
    // SAFETY: the pointers are to locals, and the buffer has the length that the first call asked for. Every record is
    // of the union's one kind.
    let sets = unsafe {
        let process = GetCurrentProcess();
        if GetActiveProcessorGroupCount() != 1 || GetProcessAffinityMask(process, &mut allowed, &mut all) == 0 {
            return None;
        }
        GetSystemCpuSetInformation(null_mut(), 0, &mut len, process, 0);
        let mut records = vec![Record::default(); (len as usize).div_ceil(size_of::<Record>())];
        (GetSystemCpuSetInformation(records.as_mut_ptr(), len, &mut len, process, 0) != 0).then_some(())?;
        let known = records.iter().take_while(|record| record.Size as usize == size_of::<Record>());
        Vec::from_iter(known.map(|record| record.Anonymous.CpuSet))
    };
    let fastest = sets.iter().map(|set| set.EfficiencyClass).max()?;
    let mut cores = BTreeMap::new();
    for set in sets.iter().filter(|set| allowed.unbounded_shr(set.LogicalProcessorIndex.into()) & 1 != 0) {
        let (node, is_efficiency_core) = (Some(set.NumaNodeIndex.into()), set.EfficiencyClass < fastest);
        let core = cores.entry(set.CoreIndex).or_insert(Core { node, is_efficiency_core, cpus: Vec::new() });
        core.cpus.push(set.LogicalProcessorIndex.into());
    }
    let mut cores = Vec::from_iter(cores.into_values());
    cores.sort();
    (!cores.is_empty()).then_some(cores)
}

/// Keeps the calling thread on these hardware threads. Where the system declines, it stays free.
pub fn pin(cpus: &[usize]) {
    let mask = cpus.iter().filter(|&&cpu| cpu < GROUP).fold(0, |mask, cpu| mask | 1 << cpu);
    // SAFETY: the call takes no pointers.
    unsafe { SetThreadAffinityMask(GetCurrentThread(), mask) };
}

/// Windows puts a page on the node of the thread that touches it first.
pub fn spread_over_nodes(_: &mut [u8]) {}
