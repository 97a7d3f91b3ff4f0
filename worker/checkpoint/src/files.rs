//! The small text files of a model folder.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Several times the largest published tokenizer or shard index.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The size of a regular file. Opening anything else, such as a pipe, could block for good.
pub fn size(path: &Path) -> Result<u64> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(metadata.len()),
        Ok(_) => Err(Error::new(path, "this is not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(Error::new(path, "the file is missing; download the model again"))
        }
        Err(error) => Err(Error::new(path, error)),
    }
}

/// Whether the folder lists the file. A dangling link counts, so that it is reported rather than passed over.
pub fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The folder of a file. Links are left unresolved: in the hub cache they lead to a store of nameless blobs.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::new(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}

/// UTF-8 text without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let size = size(path)?;
    if size > MAX_TEXT_BYTES {
        return Err(Error::new(path, format!("the file has {size} bytes, over the limit of {MAX_TEXT_BYTES}")));
    }
    let bytes = fs::read(path).map_err(|error| Error::new(path, error))?;
    refuse_lfs_pointer(path, &bytes)?;
    let mut text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| Error::new(path, "this is not UTF-8 text; save it as UTF-8"))?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

pub fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        // The parser's own words, such as "expected value", do not show a comment or a NaN to be the cause.
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let near: String =
            line[line.floor_char_boundary(error.column().saturating_sub(30))..].chars().take(50).collect();
        let near = if near.trim().is_empty() { String::new() } else { format!(", near `{}`", near.trim()) };
        Error::new(path, format!("malformed JSON: {error}{near}"))
    })
}

pub fn truncated(path: &Path, size: u64, what: &str, needed: u64) -> Error {
    Error::new(path, format!("the file is truncated: it has {size} bytes, but {what} {needed}; download it again"))
}
