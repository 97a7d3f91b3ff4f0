//! The step loop's part in images: decoding files on another thread, running the tower between steps, and the encoder
//! cache. A tile is encoded only if a step is about to need it, so one within a cached prefix never is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use rayon::prelude::*;
use spillway_image::{Pixels, Size};
use spillway_ir::{Error, ImageSpan, Result, Tile};
use spillway_models::Vision;
use spillway_proto::{Finish, FinishReason, Image, PrefixRetention};
use spillway_telemetry::metric;

use super::Engine;
use super::request::TileRows;

/// Of host memory, for the rows of the tiles that were used last.
const CACHE_BYTES: usize = 256 << 20;
/// How long a step with nothing to run waits for a file, before it looks for changes again.
const DECODE_TIMEOUT: Duration = Duration::from_millis(5);

/// One image is under way at a time.
struct Job {
    key: Arc<[u8]>,
    /// Its tiles with their indices, or what is wrong with its file.
    tiles: Receiver<std::result::Result<(usize, Tile), String>>,
    current: Option<(usize, Tile)>,
}

#[derive(Default)]
pub struct Encoder {
    job: Option<Job>,
    /// By key and index, least recently used first.
    cache: VecDeque<(Arc<[u8]>, usize, TileRows)>,
}

impl Encoder {
    fn cached(&mut self, key: &[u8], index: usize) -> Option<TileRows> {
        let entry = self.cache.remove(self.cache.iter().position(|entry| (&*entry.0, entry.1) == (key, index))?)?;
        self.cache.push_back(entry.clone());
        metrics::counter!(metric::IMAGE_TILES, "source" => "cache").increment(1);
        Some(entry.2)
    }

    fn keep(&mut self, key: Arc<[u8]>, index: usize, rows: TileRows) {
        self.cache.push_back((key, index, rows));
        let bytes = |(.., rows): &(_, _, TileRows)| rows.iter().map(|part| size_of_val(&**part)).sum::<usize>();
        let mut total: usize = self.cache.iter().map(bytes).sum();
        while total > CACHE_BYTES {
            total -= self.cache.pop_front().as_ref().map_or(total, bytes);
        }
    }
}

/// A tile as the tower takes it. `grid` is in tokens.
fn patches(Vision { tower, preprocessor, .. }: &Vision, pixels: &Pixels, grid: Size) -> Tile {
    let (merge, levels, [width, patch_width]) = (tower.merge, preprocessor.levels(), tower.widths());
    let span =
        ImageSpan { start: 0, len: grid.width * grid.height * merge * merge, columns: grid.width * merge, merge };
    let [mut hidden, mut values] = [width, patch_width].map(|width| vec![0.0; span.len * width]);
    hidden.par_chunks_mut(width).zip(values.par_chunks_mut(patch_width)).enumerate().for_each(
        |(index, (hidden, values))| {
            tower.embed_position(&span, index, hidden);
            pixels.patch(span.place(index), preprocessor.patch, &levels, values);
        },
    );
    Tile { span, pixels: values, hidden, next_pass: 0, parts: vec![Vec::new(); tower.parts()] }
}

impl Job {
    /// Prepares an image's tiles from the `first` on, one ahead of the tower.
    fn start(vision: Vision, image: Image, key: Arc<[u8]>, first: usize) -> Result<Self> {
        let (sender, tiles) = sync_channel(0);
        let prepare = move || {
            let layout =
                vision.preprocessor.layout(Size { width: image.width as usize, height: image.height as usize });
            match vision.preprocessor.tiles(&image.file, layout) {
                Ok(tiles) => tiles
                    .iter()
                    .enumerate()
                    .skip(first)
                    .all(|(index, pixels)| sender.send(Ok((index, patches(&vision, pixels, layout.grid)))).is_ok()),
                Err(error) => sender.send(Err(error.to_string())).is_ok(),
            }
        };
        let thread = std::thread::Builder::new().name("image".into()).spawn(prepare);
        thread.map_err(|error| Error::Failed(format!("cannot start the thread that decodes an image: {error}")))?;
        Ok(Self { key, tiles, current: None })
    }
}

impl Engine<'_> {
    /// Gives the oldest request that waits for an image one call of the tower, and says whether that ran.
    pub(super) fn encode_images(&mut self) -> Result<bool> {
        let Some(vision) = &self.limits.vision else { return Ok(false) };
        let passes = vision.tower.passes.len();
        for request in self.running.iter_mut().filter(|request| request.restore.is_none()) {
            request.lacking_tiles(false).for_each(|tile| tile.rows = self.encoder.cached(&tile.key, tile.index));
            let first = request.lacking_tiles(false).next().map(|tile| (tile.image, tile.key.clone(), tile.index));
            if let (None, Some((image, key, index))) = (&self.encoder.job, first) {
                self.encoder.job = Some(Job::start(vision.clone(), request.images.files[image].clone(), key, index)?);
            }
        }
        let Some(mut job) = self.encoder.job.take() else { return Ok(false) };
        let stalled = self.in_flight.is_empty() && !self.running.iter().any(|request| request.has_images_ready());
        let timeout = if stalled { DECODE_TIMEOUT } else { Duration::ZERO };
        let (index, mut tile) =
            match job.current.take().map_or_else(|| job.tiles.recv_timeout(timeout), |it| Ok(Ok(it))) {
                Ok(Ok(next)) => next,
                Err(RecvTimeoutError::Timeout) => {
                    self.encoder.job = Some(job);
                    return Ok(false);
                }
                failed => {
                    let why = failed.ok().and_then(|it| it.err()).unwrap_or("cannot be decoded".into());
                    self.refuse_image(&job.key, &why);
                    return Ok(false);
                }
            };
        let mut lacking = self.running.iter_mut().flat_map(|request| request.lacking_tiles(true));
        if !lacking.any(|tile| tile.key == job.key && tile.index == index) {
            return Ok(false);
        }
        drop(lacking);
        self.backend.encode(&mut tile)?;
        if tile.next_pass < passes {
            self.encoder.job = Some(Job { current: Some((index, tile)), ..job });
        } else if self.hand_out(&job.key, index, tile.parts.into()) {
            self.encoder.job = Some(job);
        }
        Ok(true)
    }

    /// Gives a tile's rows to all who lack them, and says whether any lacks the image's next tile.
    fn hand_out(&mut self, key: &Arc<[u8]>, index: usize, rows: TileRows) -> bool {
        metrics::counter!(metric::IMAGE_TILES, "source" => "tower").increment(1);
        let (mut is_retained, mut goes_on) = (false, false);
        for request in &mut self.running {
            let retains = request.block_table.retention == PrefixRetention::Keep;
            for tile in request.lacking_tiles(true).filter(|tile| tile.key == *key) {
                goes_on |= tile.index == index + 1;
                if tile.index == index {
                    (tile.rows, is_retained) = (Some(rows.clone()), is_retained || retains);
                }
            }
        }
        if is_retained {
            self.encoder.keep(key.clone(), index, rows);
        }
        goes_on
    }

    fn refuse_image(&mut self, key: &[u8], why: &str) {
        for index in (0..self.running.len()).rev() {
            let image = self.running[index].lacking_tiles(true).find(|tile| *tile.key == *key).map(|tile| tile.image);
            if let Some(image) = image {
                self.end(
                    index,
                    Finish::new(FinishReason::Invalid, format!("image {} of the request {why}", image + 1)),
                );
            }
        }
    }
}
