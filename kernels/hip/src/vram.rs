//! What amdgpu's sysfs says of a card's memory, which the runtime leaves out.

use std::path::Path;

#[derive(Debug, PartialEq)]
pub struct Memory {
    pub free: u64,
    pub is_unified: bool,
}

/// Corrects the runtime's `free` and `total` by the files in `folder`.
///
/// The runtime does not count what a compositor, Vulkan or OpenGL holds. An integrated GPU for which it reports more
/// than the BIOS has set aside takes that from the host's RAM.
pub fn correct(folder: &Path, [free, total]: [u64; 2], is_integrated: bool) -> Memory {
    let read = |name| std::fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
    match read("mem_info_vram_total").zip(read("mem_info_vram_used")) {
        Some((own, used)) if total <= own || !is_integrated => {
            Memory { free: free.min(own.saturating_sub(used)), is_unified: false }
        }
        _ => Memory { free, is_unified: is_integrated },
    }
}
