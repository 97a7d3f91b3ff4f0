//! Digests, and the detection of changed files.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use super::digest::PIECE_BYTES;
use super::*;

const LEN: usize = PIECE_BYTES + 1000;

fn write(folder: &Path, name: &str) -> PathBuf {
    fs::write(folder.join(name), vec![1; LEN]).unwrap();
    folder.join(name)
}

/// As a worker does, once the files have settled.
fn open(paths: &[&Path], settings: &str) -> Arc<WeightFiles> {
    let model = paths.iter().map(|path| Blob::open(path).unwrap()).collect();
    let files = WeightFiles::open(&Contents { model, settings: settings.into(), ..Contents::default() }).unwrap();
    std::thread::sleep(files.unsettled(SystemTime::now()).map_or(Duration::ZERO, |(_, wait)| wait));
    files
}

/// Also says whether it read the files.
fn digest(files: &WeightFiles, cache: Option<&Path>) -> (blake3::Hash, bool) {
    let status = Status::new(String::new(), String::new());
    let digest = files.digest_with(&DigestCache(cache.map(Path::to_owned)), &files.model, &status).unwrap();
    (digest, status.watch().borrow().progress.as_ref().unwrap().stage.contains("hashing"))
}

/// Keeps the size and `mtime`.
fn overwrite_byte(path: &Path, offset: usize) {
    let mut file = File::options().write(true).open(path).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.seek(SeekFrom::Start(offset as u64)).unwrap();
    file.write_all(&[2]).unwrap();
    file.set_modified(mtime).unwrap();
}

#[test]
fn copies_have_one_digest_which_any_byte_or_setting_changes() {
    let folder = tempfile::tempdir().unwrap();
    let (path, copy) = (write(folder.path(), "a"), write(folder.path(), "b"));
    let of = |path: &Path, settings| digest(&open(&[path], settings), Some(&folder.path().join("cache"))).0;
    let mut seen = vec![of(&path, "{}"), of(&path, r#"{"rope_theta":1}"#)];
    assert!(of(&copy, "{}") == seen[0] && seen[0] != seen[1]);
    for offset in [0, PIECE_BYTES - 1, PIECE_BYTES, LEN - 1] {
        overwrite_byte(&path, offset);
        let found = of(&path, "{}");
        assert!(!seen.contains(&found), "byte {offset}");
        seen.push(found);
    }
}

#[test]
fn a_file_is_hashed_once_even_where_the_cache_cannot_be_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), "a");
    let unwritable = path.join("cache");
    let (first, was_read) = digest(&open(&[&path], ""), Some(&unwritable));
    assert!(was_read);
    assert_eq!(digest(&open(&[&path], ""), Some(&unwritable)), (first, false));
}

#[test]
fn a_fresh_file_is_left_to_settle_for_longer_where_times_are_whole_seconds() {
    let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    let stamp = |millis: i128| Stamp { device: 0, inode: 0, len: 0, links: 1, mtime: 0, ctime: millis * 1_000_000 };
    assert_eq!(stamp(5001).time_to_settle(at(5011)), Some(Duration::from_millis(40)));
    assert_eq!(stamp(5001).time_to_settle(at(6000)), None);
    assert_eq!(stamp(5000).time_to_settle(at(6000)), Some(Duration::from_millis(1050)));
}

#[cfg(unix)]
#[test]
fn a_write_is_a_change_and_a_new_name_or_mode_is_none() {
    use std::os::unix::fs::PermissionsExt;
    type Act = fn(&Path);
    let acts: [(&str, Act, bool); 8] = [
        ("write", |path| fs::write(path, vec![2; LEN]).unwrap(), false),
        ("write with the old mtime", |path| overwrite_byte(path, 7), false),
        ("truncate", |path| File::options().write(true).open(path).unwrap().set_len(9).unwrap(), false),
        ("delete", |path| fs::remove_file(path).unwrap(), true),
        ("rename over", |path| fs::rename(write(path.parent().unwrap(), "new"), path).unwrap(), true),
        ("rename", |path| fs::rename(path, path.with_file_name("old")).unwrap(), true),
        ("link", |path| fs::hard_link(path, path.with_file_name("link")).unwrap(), true),
        ("chmod", |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)).unwrap(), true),
    ];
    for (name, act, is_harmless) in acts {
        let folder = tempfile::tempdir().unwrap();
        let path = write(folder.path(), "a");
        let files = open(&[&path], "");
        digest(&files, None);
        act(&path);
        assert_eq!([files.verify().is_ok(), files.verify().is_ok()], [is_harmless; 2], "{name}");
    }
}

#[cfg(unix)]
#[test]
fn a_step_is_checked_against_the_files_that_it_or_the_step_before_read() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a", "b"].map(|name| write(folder.path(), name));
    let files = open(&[&paths[0], &paths[1]], "");
    let mapped = MappedFiles(Some(files.clone()));
    fs::write(&paths[1], vec![2; LEN]).unwrap();
    files.model[0].blob.bytes();
    mapped.verify_step().unwrap();

    files.model[1].blob.read_at(0, &mut [0]).unwrap();
    assert_eq!([(); 3].map(|()| mapped.verify_step().is_err()), [true, true, false]);
    assert!(mapped.verify().unwrap_err().to_string().starts_with(&paths[1].display().to_string()));
}

#[cfg(unix)]
#[test]
fn a_file_that_changes_before_it_is_hashed_gets_no_digest() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), "a");
    let (files, cache) = (open(&[&path], ""), folder.path().join("cache"));
    overwrite_byte(&path, 7);
    assert!(files.model[0].digest(&DigestCache(Some(cache.clone())), &|_| ()).is_err() && !cache.exists());
}
