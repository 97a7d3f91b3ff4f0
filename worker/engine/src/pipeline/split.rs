//! Which layers each stage runs, and how stages that share a device or a host divide its memory.

use std::ops::Range;

use spillway_ir::{Error, Op, Result};
use spillway_proto::{LayerRange, StageInfo};

use crate::ModelSource;

/// Refuses a number of stages, or a `--layer-split`, that the model's layers do not allow.
pub fn check(layers: usize, stages: usize, given: &[usize]) -> Result<()> {
    if stages > layers {
        let reason = format!("the model has {layers} layers, too few for {stages} stages");
        return Err(Error::unavailable(reason, "lower --pipeline-parallel-size"));
    }
    let sum = given.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
    if !given.is_empty() && (sum != layers || given.len() != stages || given.contains(&0)) {
        let reason = format!("--layer-split gives {sum} layers to {} stages, but the model has {layers}", given.len());
        let remedy = format!("give each of the {stages} stages a count of layers, with {layers} in all");
        return Err(Error::unavailable(reason, remedy));
    }
    Ok(())
}

/// The bytes of each layer's weights. An n-gram table never lies on the device, so it does not count. A layer that
/// shares an earlier one's selection of tokens counts with that, and has 0: no stage can start there.
pub fn sizes(source: &ModelSource) -> Result<Vec<u64>> {
    let size = |layer| {
        let program = source.model.program(layer..layer + 1, source.unpadded_vocab)?;
        let dense = program.ops.iter().flat_map(Op::dense_matrices).map(|matrix| matrix.data.len());
        Ok(dense.chain(program.moes().flat_map(|moe| &moe.experts).map(|mlp| mlp.bytes())).sum::<usize>() as u64)
    };
    let mut sizes = (0..source.model.layers()).map(size).collect::<Result<Vec<_>>>()?;
    for layer in (1..sizes.len()).rev().filter(|&layer| source.model.shares_selection(layer)) {
        sizes[layer - 1] += std::mem::take(&mut sizes[layer]);
    }
    Ok(sizes)
}

/// Refuses stages that would have to start where [`sizes`] allows none to. `given` has passed [`check`].
pub fn check_starts(sizes: &[u64], stages: usize, given: &[usize]) -> Result<()> {
    let allowed = Vec::from_iter((0..sizes.len()).filter(|&layer| sizes[layer] > 0));
    let mut starts = given.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
    if stages > allowed.len() || starts.any(|start| !allowed.contains(&start)) {
        let reason = format!("a stage of this model can start only at a layer with its own indexer: {allowed:?}");
        return Err(Error::unavailable(reason, "change --layer-split, or lower --pipeline-parallel-size"));
    }
    Ok(())
}

/// `sizes` are those of [`sizes`], and `given` has passed [`check`].
pub fn layer_ranges(sizes: &[u64], stages: &[StageInfo], given: &[usize]) -> Vec<LayerRange> {
    let on_host = |a: &StageInfo, b: &StageInfo| a.host == b.host;
    let on_device = |a: &StageInfo, b: &StageInfo| a.host == b.host && a.device == b.device;
    let ranges = if given.is_empty() {
        let known = stages.iter().all(|info| info.memory > 0);
        let memory = stages.iter().map(|info| {
            let sharers = stages.iter().filter(|other| on_device(info, other) && loaded(other).is_none()).count();
            if known { info.memory as f64 / sharers.max(1) as f64 } else { 1.0 }
        });
        let (memory, kept) = (Vec::from_iter(memory), Vec::from_iter(stages.iter().map(loaded)));
        // After one stage's restart, the others keep what they have.
        balance(sizes, &memory, &kept).or_else(|| balance(sizes, &memory, &[])).unwrap_or_default()
    } else {
        given.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end)).collect()
    };

    let bytes = |range: &Range<usize>| sizes[range.clone()].iter().sum::<u64>().max(1) as f64;
    let layer_range = |(info, range): (&StageInfo, &Range<usize>)| {
        // What a stage has loaded already is no longer free.
        let share = |shares: &dyn Fn(&StageInfo, &StageInfo) -> bool| {
            let rivals = stages.iter().zip(&ranges).filter(|&(other, theirs)| {
                theirs == range || (shares(info, other) && loaded(other).as_ref() != Some(theirs))
            });
            bytes(range) / rivals.map(|(_, theirs)| bytes(theirs)).sum::<f64>()
        };
        let (first_layer, end_layer) = (range.start as u32, range.end as u32);
        LayerRange { first_layer, end_layer, device_share: share(&on_device), host_share: share(&on_host) }
    };
    stages.iter().zip(&ranges).map(layer_range).collect()
}

fn loaded(info: &StageInfo) -> Option<Range<usize>> {
    Some(info.first_layer as usize..info.end_layer as usize).filter(|layers| !layers.is_empty())
}

/// The split with the least sum of bytes² / memory, which is the one whose bytes best follow the memory. Every stage
/// gets a layer, and those in `kept` get just these.
fn balance(sizes: &[u64], memory: &[f64], kept: &[Option<Range<usize>>]) -> Option<Vec<Range<usize>>> {
    // For each count of layers, the best way for the stages so far to run that many.
    let mut best = vec![None; sizes.len() + 1];
    best[0] = Some((0.0, Vec::new()));
    for (stage, memory) in memory.iter().enumerate() {
        let allowed = |range: &Range<usize>| kept.get(stage).and_then(Option::as_ref).is_none_or(|kept| kept == range);
        let ending_at = |end: usize| {
            let starts = (0..end).filter(|&start| sizes[start] > 0);
            let ways = starts.map(|start| start..end).filter(allowed).filter_map(|range| {
                let (cost, earlier): &(f64, Vec<_>) = best[range.start].as_ref()?;
                Some((cost + (sizes[range.clone()].iter().sum::<u64>() as f64).powi(2) / memory, earlier, range))
            });
            let (cost, earlier, range) = ways.min_by(|a, b| a.0.total_cmp(&b.0))?;
            Some((cost, [&earlier[..], &[range]].concat()))
        };
        best = (0..=sizes.len()).map(ending_at).collect();
    }
    best.pop().flatten().map(|(_, ranges)| ranges)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn info(device: &str, memory: u64, Range { start, end }: Range<u32>) -> StageInfo {
        StageInfo { device: device.into(), memory, first_layer: start, end_layer: end, ..Default::default() }
    }

    /// Each stage's count of layers, and its shares of the device and of the host.
    fn split(sizes: &[u64], stages: &[StageInfo], given: &[usize]) -> Vec<(u32, f64, f64)> {
        let layer_ranges = layer_ranges(sizes, stages, given).into_iter();
        layer_ranges.map(|it| (it.end_layer - it.first_layer, it.device_share, it.host_share)).collect()
    }

    #[test]
    fn layers_follow_free_memory_and_sharers_divide_it() {
        let (even, fresh) = ([10; 40], |device, memory| info(device, memory, 0..0));
        let unequal = [fresh("cuda:0", 24), fresh("cuda:1", 8)];
        assert_eq!(split(&even, &unequal, &[]), [(30, 1.0, 0.75), (10, 1.0, 0.25)]);
        assert_eq!(split(&even, &unequal, &[4, 36]), [(4, 1.0, 0.1), (36, 1.0, 0.9)]);
        let sharing = [fresh("cuda:0", 16), fresh("cuda:0", 16), fresh("cuda:1", 16)];
        assert_eq!(split(&even, &sharing, &[]), [(10, 0.5, 0.25), (10, 0.5, 0.25), (20, 1.0, 0.5)]);
        let apart = [fresh("cuda:0", 16), StageInfo { host: "other".into(), ..fresh("cuda:0", 16) }];
        assert_eq!(split(&[1, 1, 1, 3], &apart, &[]), [(3, 1.0, 1.0), (1, 1.0, 1.0)], "the output head counts");
    }

    #[test]
    fn a_restarted_stage_takes_what_the_others_leave_it() {
        let stages = [info("cuda:0", 16, 0..25), info("cuda:0", 900, 0..0)];
        assert_eq!(split(&[10; 40], &stages, &[])[1], (15, 1.0, 1.0));
        let overlapping = [info("cuda:0", 16, 0..25), info("cuda:1", 16, 10..40)];
        assert_eq!(split(&[10; 40], &overlapping, &[]), [(20, 1.0, 0.5); 2]);
    }

    #[test]
    fn a_split_that_the_model_does_not_allow_is_refused() {
        assert!(check(4, 2, &[]).is_ok() && check(4, 2, &[1, 3]).is_ok());
        assert!(check(4, 5, &[]).unwrap_err().to_string().contains("4 layers, too few for 5 stages"));
        assert!(check(4, 2, &[2, 3]).unwrap_err().to_string().contains("gives 5 layers to 2 stages"));
        assert!([&[4][..], &[4, 0], &[usize::MAX, 5]].iter().all(|given| check(4, 2, given).is_err()));
    }

    #[test]
    fn no_stage_starts_at_a_layer_that_shares_a_selection() {
        let (sizes, stages) = ([10, 40, 0, 0, 0, 10], [info("cuda:0", 16, 0..0), info("cuda:1", 12, 0..0)]);
        assert_eq!(split(&sizes, &stages, &[])[0].0, 5);
        assert!(check_starts(&sizes, 2, &[1, 5]).is_ok() && check_starts(&sizes, 3, &[]).is_ok());
        assert!(check_starts(&sizes, 2, &[3, 3]).unwrap_err().to_string().contains("[0, 1, 5]"));
        assert!(check_starts(&sizes, 4, &[]).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn every_layer_goes_to_one_stage_whatever_is_offered(
            sizes in vec(1..1u64 << 34, 5..12),
            stages in vec((0..2u8, prop_oneof![Just(0), any::<u64>()], 0..14u32, 0..14u32), 2..6),
        ) {
            let stages = Vec::from_iter(stages.into_iter().map(|(on, memory, a, b)| info(&on.to_string(), memory, a..b)));
            let (layer_ranges, mut next) = (layer_ranges(&sizes, &stages, &[]), 0);
            for layer_range in &layer_ranges {
                prop_assert!(layer_range.first_layer == next && layer_range.end_layer > next);
                prop_assert!(0.0 < layer_range.host_share && layer_range.host_share <= layer_range.device_share && layer_range.device_share <= 1.0);
                next = layer_range.end_layer;
            }
            prop_assert_eq!((layer_ranges.len(), next as usize), (stages.len(), sizes.len()));
        }
    }
}
