//! How far Windows may enlarge its page files, and with them the memory that it can promise (its commit limit).

/// The bytes that page files may reach, from the registry's `PagingFiles`. `None` if Windows sizes one itself.
fn max_bytes(entries: &str) -> Option<u64> {
    // An entry is a path, followed by its first and its greatest size in MiB unless Windows chooses them.
    let greatest = |entry: &str| entry.rsplit(' ').next()?.parse::<u32>().ok().filter(|&mib| mib > 0);
    let entries = entries.split('\0').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(|entry| Some(u64::from(greatest(entry)?) << 20)).sum()
}

/// What page files of `bytes` may still grow by. `None` if there is no known bound.
#[cfg(windows)]
pub fn room(bytes: u64) -> Option<u64> {
    use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_MULTI_SZ, RegGetValueW};
    use windows_sys::w;
    let key = w!("SYSTEM\\CurrentControlSet\\Control\\Session Manager\\Memory Management");
    let mut text = [0u16; 4096];
    let (mut size, out) = (size_of_val(&text) as u32, text.as_mut_ptr().cast());
    // SAFETY: the names end in zeros, and the other pointers are to a local buffer and to its size.
    let status = unsafe {
        RegGetValueW(
            HKEY_LOCAL_MACHINE,
            key,
            w!("PagingFiles"),
            RRF_RT_REG_MULTI_SZ,
            std::ptr::null_mut(),
            out,
            &mut size,
        )
    };
    (status == 0).then(|| max_bytes(&String::from_utf16_lossy(&text)))?.map(|max| max.saturating_sub(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_page_files_of_set_sizes_are_bounded() {
        assert_eq!(max_bytes("?:\\pagefile.sys\0\0"), None);
        assert_eq!(max_bytes("C:\\pagefile.sys 1024 4096\0D:\\pagefile.sys 0 0\0\0"), None);
        assert_eq!(max_bytes("C:\\pagefile.sys 1024 4096\0D:\\pagefile.sys 16 2048\0\0"), Some(6 << 30));
        assert_eq!(max_bytes("\0\0"), Some(0));
    }
}
