//! The console. The standard library speaks UTF-16 to it, which leaves colours and what is piped in.

use std::{env, ptr::null_mut};

use windows_sys::Win32::{
    Globalization::{CP_OEMCP, MB_ERR_INVALID_CHARS, MultiByteToWideChar},
    System::{
        Console::{
            ENABLE_VIRTUAL_TERMINAL_PROCESSING, GetConsoleCP, GetConsoleMode, GetStdHandle, STD_ERROR_HANDLE,
            SetConsoleMode,
        },
        Diagnostics::Debug::{SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode},
    },
};

/// Turns colours on, or does without. Also keeps a crash or a damaged library from waiting for a click in a dialog.
pub fn prepare_console() {
    let mut mode = 0;
    // SAFETY: the pointer is to a local, and on Windows a variable may be set at any time.
    unsafe {
        SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
        let console = GetStdHandle(STD_ERROR_HANDLE);
        if GetConsoleMode(console, &mut mode) != 0
            && SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) == 0
        {
            env::set_var("NO_COLOR", "1");
        }
    }
}

/// Text from a pipe or a file: UTF-8, UTF-16 as PowerShell writes it, or the console's code page as `cmd` does.
pub fn decode_input(bytes: Vec<u8>) -> Option<String> {
    if let Some(wide) = bytes.strip_prefix(b"\xff\xfe") {
        let (units, []) = wide.as_chunks() else { return None };
        return String::from_utf16(&Vec::from_iter(units.iter().copied().map(u16::from_le_bytes))).ok();
    }
    String::from_utf8(bytes).map_or_else(|error| from_code_page(error.as_bytes()), Some)
}

fn from_code_page(bytes: &[u8]) -> Option<String> {
    let len = i32::try_from(bytes.len()).ok()?;
    // SAFETY: both buffers have the lengths given, and with a length of 0 the call only counts.
    unsafe {
        let page = Some(GetConsoleCP()).filter(|&page| page != 0).unwrap_or(CP_OEMCP);
        let convert = |to, room| MultiByteToWideChar(page, MB_ERR_INVALID_CHARS, bytes.as_ptr(), len, to, room);
        let count = convert(null_mut(), 0);
        let mut wide = vec![0; count as usize];
        (count > 0 && convert(wide.as_mut_ptr(), count) == count).then(|| String::from_utf16(&wide).ok())?
    }
}
