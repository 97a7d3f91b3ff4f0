//! Parts are memfds, which count against no file system, and which GPU drivers pin as they do private memory.

mod exchange;
mod region;
mod socket;
#[cfg(test)]
mod tests;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread;

use sha2::{Digest, Sha256};
use spillway_ir::{Blob, Error, Progress, Result};

use crate::Origin;
use crate::parts::Part;
use exchange::{Exchange, FileServer, Key};
use region::Region;

/// More readers than this gain nothing from a disk or from the page cache.
const MAX_THREADS: usize = 16;

fn failed(error: io::Error) -> Error {
    Error::Failed(error.to_string())
}

/// Stands for a part's bytes. Within one origin, a matrix is known by its names.
fn key(origin: &Key, part: &Part<'_>) -> Result<Key> {
    let mut digest = Sha256::new_with_prefix(origin);
    for (start, matrix) in &part.matrices {
        digest.update(format!("{start} {} {} {} {:?}", matrix.format.name(), matrix.rows, matrix.cols, matrix.names));
        if matrix.names.is_empty() {
            digest.update(matrix.data.fetch()?);
        }
    }
    Ok(digest.finalize().into())
}

fn find(parts: &[Part<'_>], digest: Key) -> Result<(Exchange, Vec<Key>)> {
    // Another version may repack the same files in another way.
    let origin = Sha256::new_with_prefix(digest).chain_update(env!("CARGO_PKG_VERSION")).finalize().into();
    Ok((Exchange::new(&origin), parts.iter().map(|part| key(&origin, part)).collect::<Result<_>>()?))
}

pub fn present(parts: &[Part<'_>], digest: Key) -> Result<u64> {
    let (exchange, keys) = find(parts, digest)?;
    let files = exchange.ask(&keys).files.into_iter().zip(parts);
    let taken = files.filter_map(|(file, part)| Some((file?.metadata().ok()?.blocks() * 512).min(part.len as u64)));
    Ok(taken.sum())
}

/// A part's memory. The worker serves its parts to others for as long as it uses any.
struct Holding {
    region: Region,
    _server: Arc<FileServer>,
}

impl AsRef<[u8]> for Holding {
    fn as_ref(&self) -> &[u8] {
        self.region.bytes()
    }
}

pub fn join(parts: &[Part<'_>], origin: Origin<'_>, progress: Progress<'_>) -> Result<(Vec<Blob>, Option<String>)> {
    if parts.is_empty() {
        return Ok((Vec::new(), None));
    }
    let (regions, server, warning) = open(parts, origin.digest)?;
    fill(parts, &regions, origin, progress)?;
    let hold = |region| Blob::shared(Holding { region, _server: server.clone() });
    Ok((regions.into_iter().map(hold).collect(), warning))
}

fn open(parts: &[Part<'_>], digest: Key) -> Result<(Vec<Region>, Arc<FileServer>, Option<String>)> {
    let (exchange, keys) = find(parts, digest)?;
    // Without it, two workers that start together would each find nothing.
    let _turn = exchange.take_turn().map_err(failed)?;
    let found = exchange.ask(&keys);
    let warning = (found.unanswered && found.files.iter().any(Option::is_none))
        .then(|| "another worker did not answer, so some weights may be in host memory twice".into());
    let files =
        found.files.into_iter().zip(parts).map(|(file, part)| file.map_or_else(|| region::create(part.len), Ok));
    let files = files.collect::<io::Result<Vec<_>>>().map_err(failed)?;
    let regions = files.iter().zip(parts).map(|(file, part)| Region::map(file, part.len));
    let regions = regions.collect::<io::Result<_>>().map_err(failed)?;
    Ok((regions, Arc::new(exchange.serve_files(keys.into_iter().zip(files).collect()).map_err(failed)?), warning))
}

/// First fills the pieces that nobody has begun. Then it fills again those that are still not done, rather than wait
/// for a worker that may be dead: both write the same bytes.
fn fill(parts: &[Part<'_>], regions: &[Region], origin: Origin<'_>, progress: Progress<'_>) -> Result<()> {
    let pieces: Vec<_> =
        parts.iter().zip(regions).flat_map(|(part, region)| region.pieces().map(move |piece| (part, piece))).collect();
    let (total, passed) = (parts.iter().map(|part| part.len as u64).sum(), AtomicU64::new(0));
    each(&pieces, |(part, piece), buffer| {
        if piece.claim() {
            piece.fill(part, origin, buffer)?;
        }
        progress(passed.fetch_add(piece.len() as u64, Relaxed) + piece.len() as u64, total);
        Ok(())
    })?;
    each(
        &pieces,
        |(part, piece), buffer| if piece.is_done() { piece.touch() } else { piece.fill(part, origin, buffer) },
    )
}

/// Works through the items on all cores, each thread with a buffer of its own, until the first error.
fn each<T: Sync>(items: &[T], work: impl Fn(&T, &mut Vec<u8>) -> Result<()> + Sync) -> Result<()> {
    let (next, threads) = (AtomicUsize::new(0), thread::available_parallelism().map_or(1, usize::from));
    let drain = || {
        let (mut own, mut buffer) = (std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed))), Vec::new());
        own.try_for_each(|item| work(item, &mut buffer)).inspect_err(|_| next.store(items.len(), Relaxed))
    };
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let helpers: Vec<_> = (1..threads.min(MAX_THREADS)).filter_map(start).collect();
        let crashed = |_| Err(Error::Failed("a loading thread crashed".into()));
        helpers.into_iter().fold(drain(), |outcome, helper| outcome.and(helper.join().unwrap_or_else(crashed)))
    })
}
