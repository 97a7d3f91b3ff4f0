//! Cores as Windows tells them. Beyond 64 hardware threads it cuts a machine into groups, and threads then stay free.

use std::ptr::null_mut;

use windows_sys::Win32::System::SystemInformation::{
    GetLogicalProcessorInformation, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION as Record,
};
use windows_sys::Win32::System::Threading::{
    GetActiveProcessorGroupCount, GetCurrentProcess, GetCurrentThread, GetNumaProcessorNode, GetProcessAffinityMask,
    SetThreadAffinityMask,
};

const GROUP: usize = usize::BITS as usize;

pub fn node(cpu: usize) -> Option<usize> {
    let mut node = 0;
    // SAFETY: the pointer is to a local.
    (unsafe { GetNumaProcessorNode(cpu.try_into().ok()?, &mut node) } != 0).then_some(node.into())
}

/// The hardware threads that this process may run on, grouped by core, with each node's cores together.
pub fn cores() -> Option<Vec<Vec<usize>>> {
    let (mut len, mut allowed, mut all) = (0, 0, 0);
    // SAFETY: the pointers are to locals, and the buffer has the length that the first call asked for.
    let records = unsafe {
        if GetActiveProcessorGroupCount() != 1
            || GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all) == 0
        {
            return None;
        }
        GetLogicalProcessorInformation(null_mut(), &mut len);
        let mut records = vec![Record::default(); (len as usize).div_ceil(size_of::<Record>())];
        (GetLogicalProcessorInformation(records.as_mut_ptr(), &mut len) != 0).then_some(records)?
    };
    let masks =
        records.iter().filter(|it| it.Relationship == RelationProcessorCore).map(|it| it.ProcessorMask & allowed);
    let threads = |mask: usize| Vec::from_iter((0..GROUP).filter(|cpu| mask >> cpu & 1 != 0));
    let mut cores = Vec::from_iter(masks.filter(|&mask| mask != 0).map(threads));
    cores.sort_by_key(|threads| node(threads[0]));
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
