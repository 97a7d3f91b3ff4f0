//! Turns an execution plan into a running back end: allocates, compiles, and reads the weights in.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use spillway_ir::{BackendConfig, Blob, Choices, Error, Matrix, Mlp, Op, Place, Placement, Program, Progress, Result};

use crate::compile::kernel_cache::KernelCache;
use crate::compile::shared::Ptr;
use crate::driver::host_memory::{self, Pinned};
use crate::driver::{Driver, Resource};
use crate::expert_cache::{self, ExpertCache, Store};
use crate::runtime::arena::{Arena, Region};
use crate::runtime::backend::{GpuBackend, Memory};
use crate::runtime::builder::Content;
use crate::runtime::elastic_step::ElasticStep;
use crate::runtime::execution_plan::ExecutionPlan;
use crate::runtime::parallel;
use crate::runtime::profile::Profile;
use crate::runtime::queue::Queue;

/// Weights are read in pieces of this size, so that no more than one per thread is ever in host memory.
const PIECE: usize = 4 << 20;

pub fn load(
    driver: &Arc<dyn Driver>,
    kernel_cache: &mut KernelCache,
    program: Arc<Program>,
    config: &BackendConfig,
    choices: &Choices,
    progress: Progress<'_>,
) -> Result<GpuBackend> {
    let target = driver.target();
    let mut arena = Arena::default();
    arena.outside = shared_tables(&program);
    let mut measured = ExecutionPlan::new(target, &program, config, choices, arena);
    // Declared before the queue, so that on failure they outlive its pins.
    let mut store = Store::new(&measured.map, program.clone())?;
    let buffers = MmapRaw::from(host_memory::map(measured.arena.total(Place::Host))?);
    let taken = buffers.len() + measured.arena.outside.iter().map(|(table, _)| table.len()).sum::<usize>();
    let pin_limit = [config.experts.pin_limit, target.pin_budget].into_iter().flatten().min();
    let pin_limit = pin_limit.map(|limit| limit.saturating_sub(taken as u64));
    let pinned;
    let shared_store;
    let mut queue = Queue::new(driver.clone())?;
    queue.is_pipeline_stage = !program.is_whole();

    let host = match pin(&mut queue, &buffers) {
        Ok(host) => host,
        Err(error) if measured.host_copies.is_empty() => {
            let reason = format!("cannot pin {} MiB of host memory for transfers: {error}", buffers.len() >> 20);
            return Err(Error::unavailable(reason, "lower --max-prefill-length, or let this process lock more memory"));
        }
        Err(error) => {
            return Err(Error::Unpinnable(format!("cannot pin {} MiB of host memory: {error}", buffers.len() >> 20)));
        }
    };
    for (table, address) in &mut measured.arena.outside {
        *address = pin_shared(&mut queue, table)?;
    }
    queue.functions = kernel_cache.functions(driver.as_ref(), &measured.specs)?;
    let device = allocate(&mut queue, measured.arena.total(Place::Device))?;
    pinned = Arc::new(Pinned::new(buffers, host));
    let placed = measured.arena.placed_at(device, pinned.start());
    let mut plan = ExecutionPlan::new(target, &program, config, choices, placed.clone());
    plan.step_plan.elastic_steps = ElasticStep::all(target, &program, config, choices, &plan, &placed);
    let ExecutionPlan { step_plan, map, host_ops, stamps, arena, specs, mut uploads, host_copies } = plan;

    queue.profile = Profile { stamps, names: specs.iter().map(ToString::to_string).collect(), ..Profile::default() };
    uploads.extend(expert_cache::uploads(&program, &map));
    let (tables, table_bytes) = arena.extent(Region::Tables);
    uploads.push((tables, Content::Blob(vec![0; table_bytes].into())));
    let stored =
        map.layers.iter().filter(|layer| layer.is_stored()).flat_map(|it| it.experts(&program)).map(Mlp::bytes);
    let sizes = uploads.iter().map(|(_, content)| content.len()).chain(host_copies.iter().map(|(_, blob)| blob.len()));
    let (total, done) = (sizes.chain(stored).chain([map.tier.cached_bytes()]).sum::<usize>() as u64, AtomicU64::new(0));
    let loaded = |bytes: usize| progress(done.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64, total);

    upload(driver.as_ref(), uploads, &loaded)?;
    parallel::map(pieces(host_copies), |(to, piece)| {
        // SAFETY: pieces do not overlap, and no step has run.
        piece.read_at(0, unsafe { pinned.slice(to, piece.len()) }).inspect(|()| loaded(piece.len()))
    })?;
    if map.host_bytes > 0 || !map.tier.is_empty() {
        let mut pins = Vec::new();
        // SAFETY: the queue takes the pins, and is dropped before the store here and in the back end.
        let filled = unsafe { store.fill(driver.as_ref(), &map, pin_limit, &mut pins, &loaded) };
        pins.into_iter().for_each(|pin| queue.hold(pin));
        filled?;
    }
    let host = host_ops.load(config, choices, progress)?;
    shared_store = Arc::new(store);
    let experts = ExpertCache::start(&mut queue, config, choices, map, shared_store.clone(), pinned.clone())?;
    GpuBackend::new(Memory { queue, experts, pinned: pinned.clone() }, program, *config, step_plan, host)
}

fn allocate(queue: &mut Queue, bytes: usize) -> Result<u64> {
    let address = queue.driver.allocate(bytes).map_err(|error| {
        Error::unavailable(
            format!("cannot allocate {} MiB on the GPU: {error}", bytes >> 20),
            "close other programs that use it, or lower --vram-limit",
        )
    })?;
    queue.hold(Resource::Memory(address));
    Ok(address)
}

fn pin(queue: &mut Queue, buffers: &MmapRaw) -> Result<u64> {
    // SAFETY: the queue takes the pin, and is dropped before the mapping here and in the back end.
    let address = unsafe { queue.driver.pin(buffers.as_mut_ptr(), buffers.len()) }?;
    queue.hold(Resource::Pinned(buffers.as_ptr() as usize));
    Ok(address)
}

/// The pinned lookup tables that each have some shared memory to themselves, with no address yet.
fn shared_tables(program: &Program) -> Vec<(Blob, u64)> {
    let mut found: Vec<(Blob, u64)> = Vec::new();
    for Matrix { data, .. } in
        program.ops.iter().filter_map(Op::table).filter(|it| it.placement == Some(Placement::Pinned))
    {
        let comes_first = data.shared_whole().and_then(|whole| whole.slice(0..data.len())).as_ref() == Some(data);
        if comes_first && found.iter().all(|(known, _)| known != data) {
            found.push((data.clone(), 0));
        }
    }
    found
}

fn pin_shared(queue: &mut Queue, table: &Blob) -> Result<u64> {
    let whole = table.shared_whole().unwrap_or_else(|| table.clone());
    let start = whole.bytes().as_ptr();
    // SAFETY: the queue takes the pin, and is dropped before the store, whose program keeps the memory mapped. The
    // device only reads a table.
    let address = unsafe { queue.driver.pin(start.cast_mut(), whole.len()) }.map_err(|error| {
        Error::Unpinnable(format!("cannot pin {} MiB of shared memory: {error}", whole.len() >> 20))
    })?;
    queue.hold(Resource::Pinned(start as usize));
    Ok(address)
}

fn pieces(blobs: Vec<(Ptr<u8>, Blob)>) -> Vec<(Ptr<u8>, Blob)> {
    let cut = blobs.iter().flat_map(|(to, blob)| {
        (0..blob.len()).step_by(PIECE).filter_map(|at| Some((to.at(at), blob.slice(at..blob.len().min(at + PIECE))?)))
    });
    cut.collect()
}

fn upload(driver: &dyn Driver, uploads: Vec<(Ptr<u8>, Content)>, loaded: &(dyn Fn(usize) + Sync)) -> Result<()> {
    let blobs = uploads.into_iter().map(|(to, content)| (to, content.into_blob()));
    let pieces = pieces(blobs.collect());
    parallel::map(pieces.chunks(16).collect(), |batch| {
        let mut buffer = vec![0; batch.iter().map(|(_, piece)| piece.len()).max().unwrap_or(0)];
        batch.iter().try_for_each(|(to, piece)| {
            let bytes = &mut buffer[..piece.len()];
            piece.read_at(0, bytes)?;
            // SAFETY: the builder took room for these bytes at this address, and no step has run.
            unsafe { driver.upload(to.0, bytes) }.inspect(|()| loaded(bytes.len()))
        })
    })?;
    driver.synchronize()
}
