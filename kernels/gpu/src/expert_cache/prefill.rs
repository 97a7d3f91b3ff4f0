//! Expert streaming and prefetch in prefill, or any other step that the host plans.
//!
//! The host reads each expert's token count. Cached experts run in place, those with few tokens may go to the CPU, and
//! the rest stream through the staging ring in transfers of several experts, so that copies overlap compute and the
//! cache stays as decode left it. Experts that the next layer is all but sure to need are sent while its other kernels
//! run.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use spillway_ir::{Result, Strategy};

use super::ExpertCache;
use super::cpu_offload::{CpuOffload, Phase};
use super::elastic::Loan;
use super::map::Layer;
use crate::compile::abi::{FLAG_IDLE, NONE, Pdl, PostArgs, ReportArgs, Work};
use crate::compile::shared::Ptr;
use crate::driver::{Event, Stream};
use crate::ops::gemm::{Ffn, ItemSizes};
use crate::runtime::queue::{LaunchConfig, Queue};
use crate::runtime::step::Tables;

/// An expert is sent ahead if it is expected to get this many tokens.
const SURE_TOKENS: f32 = 4.0;
/// How much slower a copy through the pinned ring is taken to be.
pub const UNPINNED_COST: f32 = 1.3;
/// Of the experts that the bus brought a layer, the share that the next may get ahead. The rest is left open, so that
/// the CPU's share can grow.
const AHEAD_SHARE: f32 = 0.75;

/// Experts that share a group of the staging ring.
struct Transfer {
    group: usize,
    experts: Vec<usize>,
}

pub struct Prefill {
    copies: Stream,
    counted: Event,
    /// For each group: its copies have landed, and its kernels have ended.
    groups: Vec<(Event, Event)>,
    next_group: usize,
    /// Transfers already sent for the coming layer.
    ahead: Vec<Transfer>,
    /// The most experts to send ahead.
    max_ahead: usize,
    /// The cache as of this step.
    pub slot_of: Vec<u32>,
    /// The experts whose slots this step has borrowed, with those slots. The device's tables still list them.
    lent: Vec<(usize, usize)>,
    /// Each expert's tokens per token of recent steps. Before the first, it is set low to send little on a guess.
    shares: Vec<f32>,
    /// Until the CPU has had a share, its rate is a guess, and a self-test has not seen it take one.
    cpu_tried: bool,
}

impl Prefill {
    pub fn new(queue: &mut Queue, layers: &[Layer], groups: usize, slot_of: Vec<u32>) -> Result<Self> {
        let guesses = layers.iter().flat_map(|layer| vec![0.25 * layer.top_k as f32 / layer.count as f32; layer.count]);
        Ok(Self {
            copies: queue.side_stream()?,
            counted: queue.event()?,
            groups: (0..groups).map(|_| Ok((queue.event()?, queue.event()?))).collect::<Result<_>>()?,
            next_group: 0,
            ahead: Vec::new(),
            max_ahead: usize::MAX,
            slot_of,
            lent: Vec::new(),
            shares: guesses.collect(),
            cpu_tried: false,
        })
    }

    fn transfers(&mut self, experts: &[usize], group_slots: usize) -> Vec<Transfer> {
        let transfers = experts.chunks(group_slots.max(1)).map(|experts| {
            self.next_group = (self.next_group + 1) % self.groups.len();
            Transfer { group: self.next_group, experts: experts.to_vec() }
        });
        transfers.collect()
    }
}

/// How many of the misses, given as (CPU time, copy time, tokens) in the order that suits the CPU, it should take so
/// that it finishes with PCIe, which is already busy for `busy`.
fn cpu_share(misses: &[(f32, f32, usize)], busy: f32, max_rows: usize) -> usize {
    let (mut cpu, mut pcie, mut rows) = (0.0, busy + misses.iter().map(|miss| miss.1).sum::<f32>(), 0);
    let taken = misses.iter().take_while(|&&(cpu_time, copy_time, tokens)| {
        (cpu, rows) = (cpu + cpu_time, rows + tokens);
        let gains = cpu < pcie && rows <= max_rows;
        pcie -= copy_time;
        gains
    });
    taken.count()
}

/// A transfer's items in the work list: those with few tokens, and those with many.
type Items = (Range<usize>, Range<usize>);

impl ExpertCache {
    /// Learns what the cache holds outside the step's loan, and starts sending the first layer's experts.
    pub fn begin_prefill(&mut self, queue: &mut Queue, tokens: usize, loan: Option<&Loan>) -> Result<()> {
        if !self.map.offloaded {
            return Ok(());
        }
        let (host_slot_of, count) = (self.map.planning.host_slot_of, self.prefill.slot_of.len());
        queue.copy(host_slot_of, self.map.cache.slot_of, count)?;
        queue.record(self.prefill.counted)?;
        self.wait(queue, self.prefill.counted)?;
        // SAFETY: the copy that wrote the table has ended.
        self.prefill.slot_of = unsafe { self.pinned.read(host_slot_of, count) };
        for (expert, slot) in self.prefill.slot_of.iter_mut().enumerate() {
            if loan.is_some_and(|loan| loan.slots.contains(&(*slot as usize))) {
                self.prefill.lent.push((expert, std::mem::replace(slot, NONE) as usize));
            }
        }
        self.send_ahead(queue, 0, tokens)
    }

    /// Queues the copies that bring experts back to the slots that the step has borrowed, behind all its kernels.
    pub fn refill_lent_slots(&mut self, queue: &mut Queue) -> Result<()> {
        if self.prefill.lent.is_empty() {
            return Ok(());
        }
        let (map, lent) = (&self.map, std::mem::take(&mut self.prefill.lent));
        let uploads = Vec::from_iter(lent.into_iter().map(|(expert, slot)| {
            let layer = map.layer_of(expert);
            (layer, expert - layer.first_expert, map.slot_address(layer, slot))
        }));
        self.copies += uploads.len() as u64;
        self.copied_bytes += uploads.iter().map(|(layer, ..)| layer.bytes as u64).sum::<u64>();
        let watch = || self.cpu_offload.iter_mut().for_each(CpuOffload::watch);
        queue.barrier();
        // SAFETY: the slots are the cache's, and the kernels that used them are earlier in this stream.
        unsafe { self.pinned_ring.send(queue, queue.stream, uploads, watch) }
    }

    /// Queues the report of a layer's routing that [`ExpertCache::run_layer`] waits for.
    pub fn request_counts(&mut self, queue: &mut Queue, layer: usize) -> Result<()> {
        let (planning, experts) = (&self.map.planning, self.map.layers[layer].count as u32);
        let args = ReportArgs { counts: self.map.counts, host_counts: planning.host_counts, experts };
        queue.launch(planning.report, LaunchConfig::new([1, 1, 1], 256, 0), &args)?;
        queue.record(self.prefill.counted)
    }

    /// Queues a layer's routed experts, and returns whether the CPU has a share.
    pub fn run_layer(
        &mut self,
        queue: &mut Queue,
        index: usize,
        tokens: usize,
        mut post: PostArgs,
        ffn: &Ffn,
    ) -> Result<bool> {
        self.wait(queue, self.prefill.counted)?;
        let map = self.map.clone();
        let (layer, planning) = (&map.layers[index], &map.planning);
        // SAFETY: the report has ended.
        let counts: Vec<u32> = unsafe { self.pinned.read(planning.host_counts, layer.count) };
        let counts: Vec<usize> = counts.into_iter().map(|count| (count as usize).min(tokens)).collect();
        let weight = (tokens as f32 / 1024.0).min(0.7);
        for (share, &count) in self.prefill.shares[layer.first_expert..].iter_mut().zip(&counts) {
            *share += weight * (count as f32 / tokens as f32 - *share);
        }

        let mut transfers = std::mem::take(&mut self.prefill.ahead);
        // Those were sent for the target's first layer.
        transfers.retain(|_| !layer.drafts);
        let sent = transfers.len();
        let slot_of = &self.prefill.slot_of[layer.first_expert..];
        let (hits, mut misses): (Vec<_>, Vec<_>) =
            (0..layer.count).filter(|&e| counts[e] > 0).partition(|&e| slot_of[e] != NONE);
        let hits: Vec<_> = hits.into_iter().map(|e| (e, map.slot_address(layer, slot_of[e] as usize))).collect();
        self.hits += hits.len() as u64;
        misses.retain(|expert| !transfers.iter().any(|transfer| transfer.experts.contains(expert)));
        // The disk is read once, in order, after PCIe has been given the rest.
        let on_disk = Vec::from_iter(misses.extract_if(.., |&mut expert| self.store.is_on_disk(layer, expert)));
        let on_cpu = self.take_for_cpu(queue, layer, &counts, &transfers, &mut misses)?;
        misses.extend(on_disk);
        transfers.extend(self.prefill.transfers(&misses, map.staging.group_slots));
        let brought: usize = transfers.iter().map(|transfer| transfer.experts.len()).sum();
        self.prefill.max_ahead = if on_cpu.is_empty() { usize::MAX } else { (AHEAD_SHARE * brought as f32) as usize };

        let mut list = Vec::new();
        let mut list_all = |experts: &[(usize, Ptr<u8>)]| {
            list_work(&mut list, layer, experts, &counts, tokens, post.pairs, ffn.item_sizes())
        };
        let cached = list_all(&hits);
        let streamed: Vec<Items> = transfers.iter().map(|transfer| list_all(&self.staged(transfer))).collect();
        let places: Vec<u32> =
            on_cpu.iter().flat_map(|&e| e * tokens..e * tokens + counts[e]).map(|place| place as u32).collect();
        // SAFETY: the last layer's tables were copied, and its job done, before this layer was routed.
        let out = unsafe { self.pinned.slice(planning.host_tables, planning.table_bytes) };
        let mut tables = Tables { out, device: planning.tables, used: 0 };
        let list = tables.append(&list)?;
        (post.places, post.posted) = (tables.append(&places)?, planning.posted);
        queue.copy(planning.tables, planning.host_tables, tables.used)?;
        if !on_cpu.is_empty() {
            let tasks: Vec<u32> = on_cpu.iter().flat_map(|&e| [e as u32, counts[e] as u32]).collect();
            // SAFETY: the flag says idle until the kernel launched next, so the mailbox is this thread's.
            unsafe {
                self.pinned.write(map.mailbox.job, &[index as u32, on_cpu.len() as u32, 0, 1]);
                self.pinned.write(map.mailbox.tasks, &tasks);
            }
            queue.launch(planning.post, LaunchConfig::new([places.len(), 1, 1], 256, 0), &post)?;
        }

        run_items(queue, ffn, list, cached)?;
        for (number, (transfer, items)) in transfers.iter().zip(streamed).enumerate() {
            if number >= sent {
                self.send(queue, layer, transfer)?;
            }
            let (landed, used) = self.prefill.groups[transfer.group];
            queue.await_event(landed)?;
            run_items(queue, ffn, list, items)?;
            queue.record(used)?;
        }
        self.send_ahead(queue, index + 1, tokens)?;
        if layer.is_mapped() && !on_cpu.is_empty() {
            self.await_cpu(queue)?;
        }
        Ok(!on_cpu.is_empty())
    }

    /// Waits here for the CPU's share, and not in a kernel. Reading it from a disk may take seconds, and a display's
    /// driver resets a card on which a kernel runs for two.
    fn await_cpu(&mut self, queue: &mut Queue) -> Result<()> {
        // By then the job has been posted.
        queue.record(self.prefill.counted)?;
        self.wait(queue, self.prefill.counted)?;
        while self.pinned.flag(self.map.mailbox.flag).load(Acquire) != FLAG_IDLE {
            self.cpu_offload.iter_mut().for_each(CpuOffload::watch);
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    /// Moves the misses that the CPU should compute out of `misses`.
    fn take_for_cpu(
        &mut self,
        queue: &Queue,
        layer: &Layer,
        counts: &[usize],
        sent: &[Transfer],
        misses: &mut Vec<usize>,
    ) -> Result<Vec<usize>> {
        if layer.strategy == Strategy::Offload || self.cpu_offload.is_none() {
            return Ok(Vec::new());
        }
        // The job of the layer before has ended.
        self.rates.cpu_in_prefill.observe(self.cpu_jobs(Phase::Prefill));
        let copy_time = |expert| {
            layer.bytes as f32 * self.rates.copy * if self.store.is_pinned(layer, expert) { 1.0 } else { UNPINNED_COST }
        };
        let [cpu_start, cpu_byte, cpu_extra_byte] = self.rates.cpu_in_prefill.terms();
        let cpu_time = |expert: usize| layer.bytes as f32 * (cpu_byte + cpu_extra_byte * (counts[expert] - 1) as f32);
        let mut busy = -cpu_start;
        for transfer in sent {
            if !queue.driver.is_done(self.prefill.groups[transfer.group].0)? {
                busy += transfer.experts.iter().map(|&expert| copy_time(expert)).sum::<f32>();
            }
        }
        let suits_cpu = |expert| cpu_time(expert) / copy_time(expert);
        misses.sort_by(|&a, &b| suits_cpu(a).total_cmp(&suits_cpu(b)).then(counts[a].cmp(&counts[b])));
        let costs: Vec<_> =
            misses.iter().map(|&expert| (cpu_time(expert), copy_time(expert), counts[expert])).collect();
        if let Some((first_cpu_time, ..)) = costs.first().filter(|_| !self.prefill.cpu_tried) {
            // As if PCIe were busy for that long, so that the CPU takes at least this miss.
            busy += 2.0 * first_cpu_time;
        }
        let share = cpu_share(&costs, busy, self.map.mailbox_rows);
        self.prefill.cpu_tried |= share > 0;
        Ok(misses.drain(..share).collect())
    }

    fn send_ahead(&mut self, queue: &mut Queue, index: usize, tokens: usize) -> Result<()> {
        let map = self.map.clone();
        let Some(layer) = map.layers.get(index).filter(|layer| !layer.drafts) else { return Ok(()) };
        let (slot_of, shares) =
            (&self.prefill.slot_of[layer.first_expert..], &self.prefill.shares[layer.first_expert..]);
        let mut likely: Vec<_> =
            (0..layer.count).filter(|&e| slot_of[e] == NONE && shares[e] * tokens as f32 >= SURE_TOKENS).collect();
        likely.retain(|&expert| !self.store.is_on_disk(layer, expert));
        likely.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        // More than the pinned ring holds would block the host, which has the layer's other kernels to launch.
        let mut bounced = 0..map.pinned_ring.slot_count();
        likely.retain(|&expert| self.store.is_pinned(layer, expert) || bounced.next().is_some());
        likely.truncate(map.staging.slot_count().min(self.prefill.max_ahead));
        let transfers = self.prefill.transfers(&likely, map.staging.group_slots);
        transfers.iter().try_for_each(|transfer| self.send(queue, layer, transfer))?;
        self.prefill.ahead = transfers;
        Ok(())
    }

    /// A transfer's experts with their places in the ring.
    fn staged(&self, transfer: &Transfer) -> Vec<(usize, Ptr<u8>)> {
        transfer.experts.iter().copied().zip(self.map.staging.slots(transfer.group)).collect()
    }

    fn send(&mut self, queue: &Queue, layer: &Layer, transfer: &Transfer) -> Result<()> {
        let (driver, copies, (landed, used)) =
            (&queue.driver, self.prefill.copies, self.prefill.groups[transfer.group]);
        driver.await_event(copies, used)?;
        let uploads = self.staged(transfer).into_iter().map(|(expert, slot)| (layer, expert, slot));
        let watch = || self.cpu_offload.iter_mut().for_each(CpuOffload::watch);
        // SAFETY: the slots are in the staging ring, whose last reader was just awaited.
        unsafe { self.pinned_ring.send(queue, copies, uploads, watch)? };
        self.copies += transfer.experts.len() as u64;
        self.copied_bytes += (transfer.experts.len() * layer.bytes) as u64;
        driver.record(copies, landed)
    }
}

/// Adds work for experts at the given addresses, cutting those with many tokens into blocks.
fn list_work(
    list: &mut Vec<Work>,
    layer: &Layer,
    experts: &[(usize, Ptr<u8>)],
    counts: &[usize],
    tokens: usize,
    pairs: Ptr<u32>,
    sizes: ItemSizes,
) -> Items {
    let (mut few, mut many) = (Vec::new(), Vec::new());
    for &(expert, weights) in experts {
        let mut done = 0;
        while let left @ 1.. = counts[expert] - done {
            let (items, size) =
                if left <= sizes.max_for_gemv { (&mut few, sizes.gemv) } else { (&mut many, sizes.gemm) };
            let (first, count) = ((expert * tokens + done) as u32, left.min(size) as u32);
            let scales = layer.scales.at(expert * layer.scales_per_expert);
            items.push(Work { weights, source: Ptr::default(), scales, pairs, first, count });
            done += count as usize;
        }
    }
    let (start, middle) = (list.len(), list.len() + few.len());
    list.extend(few.into_iter().chain(many));
    (start..middle, middle..list.len())
}

fn run_items(queue: &mut Queue, ffn: &Ffn, list: Ptr<Work>, (few, many): Items) -> Result<()> {
    for gemm in [&ffn.up, &ffn.down] {
        if !few.is_empty() {
            gemm.grouped_gemv(queue, list.at(few.start), few.len(), ffn.item_sizes().gemv, Pdl::PrefetchWeights)?;
        }
        if !many.is_empty() {
            gemm.grouped_gemm(queue, list.at(many.start), many.len())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::cpu_share;

    #[test]
    fn the_cpu_takes_misses_until_it_would_finish_last() {
        let misses = [(1.0, 2.0, 1); 9];
        assert_eq!(cpu_share(&misses, 0.0, 100), 6);
        assert_eq!(cpu_share(&misses, 100.0, 100), 9);
        assert_eq!(cpu_share(&misses, 0.0, 4), 4);
        assert_eq!(cpu_share(&[(50.0, 2.0, 1); 9], 0.0, 100), 0);
    }
}
