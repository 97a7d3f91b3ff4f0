//! Writes files on all cores.

use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::part::{File, Out};
use crate::{Error, Progress, Result};

/// What all jobs together may hold.
const MEMORY: usize = 1 << 30;
/// For jobs of the usual size, more would outgrow that.
const MAX_THREADS: usize = 100;

/// Runs the jobs, roughly in order, on a thread for each core. The first failure stops the rest.
pub fn parallel(jobs: usize, run: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    on_threads(MAX_THREADS, jobs, run)
}

fn on_threads(most: usize, jobs: usize, run: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut own = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&job| job < jobs);
        own.try_for_each(&run).inspect_err(|_| next.store(jobs, Relaxed))
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(most).min(jobs);
    thread::scope(|scope| {
        // This thread does the share of any that the system refuses.
        let helpers = Vec::from_iter((1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)));
        let own = work();
        let joined = helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
        joined.fold(own, Result::and)
    })
}

/// No file has its own name until all of them are whole and on the disk.
pub(crate) fn write(files: &[File], folder: &Path, progress: &dyn Progress) -> Result<()> {
    progress.start("writing", files.iter().map(File::size).sum());
    let unfinished = |file: &File| folder.join(format!("{}.partial", file.name));
    let written = files.iter().map(|file| write_one(file, &unfinished(file), progress));
    for (handle, file) in written.collect::<Result<Vec<_>>>()?.into_iter().zip(files) {
        handle.sync_all().map_err(Error::io("write", &unfinished(file)))?;
    }
    let rename = |file: &File| fs::rename(unfinished(file), folder.join(&file.name));
    files.iter().try_for_each(rename).map_err(Error::io("rename a file in", folder))
}

fn write_one(file: &File, path: &Path, progress: &dyn Progress) -> Result<fs::File> {
    let handle = Mutex::new(fs::File::create_new(path).map_err(Error::io("create", path))?);
    let (mut starts, mut offset, mut jobs) = (Vec::new(), 0, 0);
    for part in &file.parts {
        starts.push((jobs, offset, AtomicUsize::new(0)));
        (jobs, offset) = (jobs + part.jobs, offset + part.size as u64);
    }
    let largest = file.parts.iter().fold(1, |largest, part| part.memory.max(largest));
    on_threads(MEMORY / largest, jobs, |job| {
        let index = starts.partition_point(|&(first, ..)| first <= job) - 1;
        let (part, (first, start, done)) = (&file.parts[index], &starts[index]);
        let write = |offset: usize, bytes: &[u8]| {
            assert!(offset + bytes.len() <= part.size, "a job writes past part {index} of {}", file.name);
            let mut handle = handle.lock().unwrap_or_else(PoisonError::into_inner);
            let written = handle.seek(SeekFrom::Start(start + offset as u64)).and_then(|_| handle.write_all(bytes));
            done.fetch_add(bytes.len(), Relaxed);
            progress.advance(bytes.len() as u64);
            written.map_err(Error::io("write", path))
        };
        (part.make)(job - first, &Out(&write))
    })?;
    let whole = file.parts.iter().zip(&starts).all(|(part, (.., done))| done.load(Relaxed) == part.size);
    assert!(whole, "the jobs of {} leave a gap", file.name);
    Ok(handle.into_inner().unwrap_or_else(PoisonError::into_inner))
}
