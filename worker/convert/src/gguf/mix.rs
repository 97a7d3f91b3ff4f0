//! llama.cpp's file types. Each has a main tensor type, and most give more bits to the tensors that matter most.

use spillway_checkpoint::gguf::layer;
use spillway_ir::Format::{self, Iq4Nl, Iq4Xs, Mxfp4, Q2K, Q3K, Q4K, Q5K, Q6K, Q8_0};

use self::Mix::*;
use crate::CanonicalModel;

/// Each has its number for `general.file_type`.
#[derive(Clone, Copy, PartialEq)]
pub enum Mix {
    TwoK = 10,
    ThreeKSmall = 11,
    ThreeKMedium = 12,
    ThreeKLarge = 13,
    FourKSmall = 14,
    FourKMedium = 15,
    FiveKSmall = 16,
    FiveKMedium = 17,
    NonLinear = 25,
    ExtraSmall = 30,
    Mxfp4Moe = 38,
}

/// By `--format`, with the main type.
pub const MIXES: [(&str, Format, Mix); 11] = [
    ("q5_k_m", Q5K, FiveKMedium),
    ("q5_k_s", Q5K, FiveKSmall),
    ("q4_k_m", Q4K, FourKMedium),
    ("q4_k_s", Q4K, FourKSmall),
    ("iq4_nl", Iq4Nl, NonLinear),
    ("iq4_xs", Iq4Xs, ExtraSmall),
    ("q3_k_l", Q3K, ThreeKLarge),
    ("q3_k_m", Q3K, ThreeKMedium),
    ("q3_k_s", Q3K, ThreeKSmall),
    ("q2_k", Q2K, TwoK),
    ("mxfp4_moe", Mxfp4, Mxfp4Moe),
];

/// A mix, with what it needs to know of a model.
pub struct Recipe {
    mix: Mix,
    main: Format,
    blocks: usize,
    /// The tensors that hold value projections, in order.
    values: Vec<String>,
    /// Query heads for each key head.
    gqa: usize,
    /// As Mixtral has, beside which attention is small.
    has_eight_experts: bool,
    /// Llama 70B or Qwen2 72B, whose value projections are small.
    is_70b: bool,
}

impl Recipe {
    /// `names` are those of all tensors in the file.
    pub fn new(mix: Mix, main: Format, source: &CanonicalModel, names: impl Iterator<Item = String>) -> Self {
        let holds_values = |name: &String| name.ends_with(".attn_v.weight") || name.ends_with(".attn_qkv.weight");
        let gqa = source.attentions().next().map_or(1, |attention| attention.heads / attention.kv.heads);
        let layers = source.model.layers();
        Self {
            mix,
            main,
            blocks: layers + usize::from(source.has_draft_head()),
            values: names.filter(holds_values).collect(),
            gqa,
            has_eight_experts: source.groups().iter().any(|group| group.len() == 8),
            is_70b: layers == 80 && gqa > 1 && ["llama", "qwen2"].contains(&source.schema().gguf.name),
        }
    }

    /// The type of a matrix, where that is not the main one.
    pub fn exception(&self, name: &str) -> Option<Format> {
        if self.mix == Mxfp4Moe {
            (!name.contains("_exps.")).then_some(Q8_0)
        } else if let Some(index) = self.values.iter().position(|own| own == name) {
            self.value(index)
        } else if name.ends_with(".attn_k.weight") {
            self.has_eight_experts.then_some(Q8_0)
        } else if name.ends_with(".attn_output.weight") {
            self.attention_output()
        } else if name.contains(".ffn_down") {
            self.down(layer(name)?)
        } else {
            None
        }
    }

    fn value(&self, index: usize) -> Option<Format> {
        let format = match self.mix {
            _ if self.has_eight_experts => Q8_0,
            TwoK if self.gqa < 4 => Q3K,
            ThreeKMedium if index < 2 => Q5K,
            TwoK | ThreeKMedium => Q4K,
            ThreeKLarge => Q5K,
            NonLinear | ExtraSmall if self.gqa >= 4 => Q5K,
            FourKSmall if index < 4 => Q5K,
            FourKMedium | FiveKMedium if is_favoured(index, self.values.len()) => Q6K,
            _ => self.main,
        };
        Some(if self.is_70b && matches!(format, Q3K | Q4K) { Q5K } else { format }).filter(|&it| it != self.main)
    }

    fn attention_output(&self) -> Option<Format> {
        match (self.mix, self.has_eight_experts) {
            (FiveKSmall | FiveKMedium, _) | (ThreeKLarge, true) => None,
            (_, true) | (ThreeKLarge, _) => Some(Q5K),
            (ThreeKMedium, _) => Some(Q4K),
            (TwoK, _) => Some(Q3K),
            _ => None,
        }
    }

    fn down(&self, layer: usize) -> Option<Format> {
        match self.mix {
            TwoK => Some(Q3K),
            ThreeKMedium if layer >= self.blocks / 16 => Some(Q4K),
            ThreeKMedium | ThreeKLarge => Some(Q5K),
            FourKSmall | NonLinear | ExtraSmall if layer < self.blocks / 8 => Some(Q5K),
            FourKMedium | FiveKMedium if is_favoured(layer, self.blocks) => Some(Q6K),
            _ => None,
        }
    }
}

/// The first and the last eighth, and every third between them.
fn is_favoured(index: usize, count: usize) -> bool {
    let middle = count / 8..7 * count / 8;
    !middle.contains(&index) || (index - middle.start) % 3 == 2
}
