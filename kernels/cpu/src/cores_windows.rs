//! Cores as Windows tells them. A hardware thread's number is 64 times its processor group, plus its place in that.

use std::ptr::null_mut;

use windows_sys::Win32::System::SystemInformation::{
    GROUP_AFFINITY, GetLogicalProcessorInformationEx, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX,
};
use windows_sys::Win32::System::Threading::{
    GetActiveProcessorGroupCount, GetCurrentProcess, GetCurrentThread, GetProcessAffinityMask, SetThreadGroupAffinity,
};

const GROUP: usize = usize::BITS as usize;

/// The hardware threads that this process may run on, grouped by core.
pub fn cores() -> Option<Vec<Vec<usize>>> {
    type Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
    let (mut len, mut allowed, mut all) = (0, usize::MAX, 0);
    // SAFETY: the pointers are to locals, and the buffer has the length that the first call asked for.
    let bytes = unsafe {
        // A process's mask means something only where there is one group.
        if GetActiveProcessorGroupCount() == 1 {
            GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all);
        }
        GetLogicalProcessorInformationEx(RelationProcessorCore, null_mut(), &mut len);
        let mut words = vec![0u64; (len as usize + size_of::<Record>()).div_ceil(8)];
        (GetLogicalProcessorInformationEx(RelationProcessorCore, words.as_mut_ptr().cast(), &mut len) != 0)
            .then_some(words)?
    };
    let (mut cores, mut at) = (Vec::new(), 0);
    while at < len as usize {
        // SAFETY: the buffer has a whole record's room past its length, and all records are of cores.
        let (size, GROUP_AFFINITY { Mask: mask, Group: group, .. }) = unsafe {
            let record = bytes.as_ptr().byte_add(at).cast::<Record>().read_unaligned();
            (record.Size, record.Anonymous.Processor.GroupMask[0])
        };
        let threads = (0..GROUP).filter(|bit| (mask & allowed) >> bit & 1 != 0);
        cores.push(Vec::from_iter(threads.map(|bit| usize::from(group) * GROUP + bit)));
        at += size.max(1) as usize;
    }
    cores.retain(|threads| !threads.is_empty());
    (!cores.is_empty()).then_some(cores)
}

/// Keeps the calling thread on those of these hardware threads that are in the first one's group.
pub fn pin(cpus: &[usize]) {
    let Some(group) = cpus.first().map(|cpu| cpu / GROUP) else { return };
    let mask = cpus.iter().filter(|&cpu| cpu / GROUP == group).fold(0, |mask, cpu| mask | 1 << (cpu % GROUP));
    let affinity = GROUP_AFFINITY { Mask: mask, Group: group as u16, ..Default::default() };
    // SAFETY: the pointer is to a local. Where the system declines, the thread stays free.
    unsafe { SetThreadGroupAffinity(GetCurrentThread(), &affinity, null_mut()) };
}

/// Windows puts a page on the node of the thread that touches it first.
pub fn spread_over_nodes(_: &mut [u8]) {}
