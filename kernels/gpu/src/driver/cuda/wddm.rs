//! The memory budgets of Windows' display driver model. Beyond them device memory is paged out with no error, and
//! pinning fails or makes later allocations fail.

use cudarc::driver::sys::CUdevice;
use windows_sys::Wdk::Graphics::Direct3D::{
    D3DKMT_CLOSEADAPTER, D3DKMT_MEMORY_SEGMENT_GROUP_LOCAL, D3DKMT_MEMORY_SEGMENT_GROUP_NON_LOCAL,
    D3DKMT_OPENADAPTERFROMLUID, D3DKMT_QUERYVIDEOMEMORYINFO, D3DKMTCloseAdapter, D3DKMTOpenAdapterFromLuid,
    D3DKMTQueryVideoMemoryInfo,
};

use super::call::call;
use crate::driver::Target;

/// A card that is not under that model (TCC) has no budgets.
pub fn within_budgets(target: Target, device: CUdevice) -> Target {
    let [local, non_local] = budgets_left(device).unwrap_or_default();
    let free_memory = target.free_memory.min(local.unwrap_or(u64::MAX));
    // Graphs and page tables draw on the same budget as pins.
    Target { free_memory, pin_budget: non_local.map(|left| left - left / 8), ..target }
}

/// In device memory, and in host memory.
fn budgets_left(device: CUdevice) -> Option<[Option<u64>; 2]> {
    let (mut adapter, mut nodes) = (D3DKMT_OPENADAPTERFROMLUID::default(), 0);
    // SAFETY: the driver is started, and the pointers are to locals. A LUID is the 8 bytes that the driver writes.
    unsafe {
        call!(cuDeviceGetLuid((&raw mut adapter.AdapterLuid).cast(), &mut nodes, device)).ok()?;
        (D3DKMTOpenAdapterFromLuid(&mut adapter) == 0).then_some(())?;
        let left = [D3DKMT_MEMORY_SEGMENT_GROUP_LOCAL, D3DKMT_MEMORY_SEGMENT_GROUP_NON_LOCAL].map(|group| {
            let mut info = D3DKMT_QUERYVIDEOMEMORYINFO {
                hAdapter: adapter.hAdapter,
                MemorySegmentGroup: group,
                ..Default::default()
            };
            (D3DKMTQueryVideoMemoryInfo(&mut info) == 0 && info.Budget > 0)
                .then(|| info.Budget.saturating_sub(info.CurrentUsage))
        });
        D3DKMTCloseAdapter(&D3DKMT_CLOSEADAPTER { hAdapter: adapter.hAdapter });
        Some(left)
    }
}
