//! Tells of a checkpoint whose maker went below a [`Floor`].

use std::collections::BTreeMap;

use crate::{Checkpoint, Floor};

/// Kinds of tensor that are named.
const NAMED: usize = 6;

impl Checkpoint {
    /// Names the weights that are coarser than their floor, if any of those that have been asked for are.
    pub fn floor_warning(&self, draft_head: Option<&Self>) -> Option<String> {
        let mut kinds: BTreeMap<_, (String, usize)> = BTreeMap::new();
        let parts = [self].into_iter().chain(draft_head);
        for (part, weight) in parts.flat_map(|part| part.weights().into_iter().map(move |weight| (part, weight))) {
            let Some(floor) = Floor::of(&weight.name).filter(|floor| !floor.allows(weight.stored)) else { continue };
            let kind = (floor, weight.name.replace(|c: char| c.is_ascii_digit(), ""), weight.stored);
            let own_name = weight.name.strip_prefix(part.prefix).unwrap_or(&weight.name);
            let stored = part.gguf.as_ref().map(|gguf| gguf.name(own_name).to_string());
            kinds.entry(kind).or_insert((stored.unwrap_or(weight.name), 0)).1 += 1;
        }
        let all: usize = kinds.values().map(|(_, count)| count).sum();
        let listed = kinds.iter().take(NAMED).map(|((floor, _, format), (name, count))| {
            let others = if *count > 1 { format!(" and {} like it are", count - 1) } else { " is".into() };
            format!("{name}{others} {}, but should stay {floor}", format.name())
        });
        let listed = listed.collect::<Vec<_>>().join("; ");
        (all > 0).then(|| {
            format!(
                "the checkpoint breaks a precision floor in {all} of its tensors, which can make a model ignore its \
                 prompt: {listed}. Choose another quantization, or make one from the original with `spillway convert`"
            )
        })
    }
}
