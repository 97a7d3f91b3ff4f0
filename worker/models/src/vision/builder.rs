//! The ViT encoder that every tower is, and the pieces that its passes share.

use spillway_checkpoint::{Result, Settings, TowerFiles};
use spillway_image::{Preprocessor, Resizing};
use spillway_ir::Precision::{Bf16, F32};
use spillway_ir::{
    Attention, Buf, Format, Gelu, ImageAttention, KvHeads, LayerNorm, Linear, Matrix, Op, PassKind, PositionTable,
    Precision, Program, QkNorm, Rope, Tower, TowerPass, Vector,
};

use super::padding::{self, Places};
use super::{Family, Vision};

/// A tile's patches, which bound a tower's memory and time. It is 4,096 tokens of Qwen's, or four megapixels.
pub const MAX_PATCHES: usize = 1 << 14;
const MAX_PATCH_SIDE: usize = 64;

/// Each size's key in an `mmproj`, after `clip.vision.`, and its names in a `vision_config`.
type Key = (&'static str, &'static [&'static str]);

#[derive(Clone, Copy)]
pub struct Sizes {
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    pub mlp: usize,
    pub patch: usize,
}

impl Sizes {
    pub fn head_dim(self) -> usize {
        self.width / self.heads
    }

    pub fn padded_head_dim(self) -> usize {
        self.head_dim().next_multiple_of(16)
    }

    pub fn padded_mlp(self) -> usize {
        self.mlp.next_multiple_of(64)
    }

    /// Values in a patch.
    pub fn pixels(self) -> usize {
        3 * self.patch * self.patch
    }
}

/// Tensors go by their published names.
pub struct TowerBuilder<'a> {
    pub files: &'a TowerFiles,
    family: &'a Family,
    /// The `vision_config`, or an `mmproj`'s metadata.
    pub settings: Settings,
    pub sizes: Sizes,
    /// That of the language model.
    pub text_width: usize,
    pub merge: usize,
    pub eps: f32,
    passes: Vec<TowerPass>,
}

impl<'a> TowerBuilder<'a> {
    pub fn new(files: &'a TowerFiles, family: &'a Family, text_width: usize) -> Result<Self> {
        let config = &files.config;
        let settings = if files.is_mmproj { Some(config.clone()) } else { config.section("vision_config")? };
        let settings = settings.ok_or_else(|| config.refuse("vision_config", "it must describe the vision tower"))?;
        let sizes = Sizes { width: 0, layers: 0, heads: 0, mlp: 0, patch: 0 };
        let mut this = Self { files, family, settings, sizes, text_width, merge: 1, eps: 1e-6, passes: Vec::new() };
        let width = this.size(("embedding_length", &["hidden_size"]), Some(1152))?;
        this.sizes = Sizes {
            width,
            layers: this.size(("block_count", &["depth", "num_hidden_layers"]), Some(12))?,
            heads: this.size(("attention.head_count", &["num_heads", "num_attention_heads"]), Some(16))?,
            mlp: this.size(("feed_forward_length", &["intermediate_size"]), Some(3072))?,
            patch: this.size(("patch_size", &["patch_size"]), Some(16))?,
        };
        if !width.is_multiple_of(4 * this.sizes.heads) || this.sizes.patch > MAX_PATCH_SIDE {
            return Err(files.refuse(format_args!("a tower needs heads in fours and patches up to {MAX_PATCH_SIDE}")));
        }
        // An `mmproj`'s epsilon is not the tower's own, but a default of its converter's.
        for key in ["layer_norm_eps", "rms_norm_eps"] {
            this.eps = this.settings.positive(key, Some(this.eps.into()))? as f32;
        }
        ["hidden_act", "hidden_activation"]
            .iter()
            .try_for_each(|key| this.settings.only(key, &["gelu_pytorch_tanh"]))?;
        this.settings.only("clip.use_silu", &[false])?;
        Ok(this)
    }

    pub fn size(&self, (in_mmproj, published): Key, default: Option<usize>) -> Result<usize> {
        let in_mmproj = format!("clip.vision.{in_mmproj}");
        let published = published.iter().find(|key| self.settings.value(key).is_some()).unwrap_or(&published[0]);
        self.settings.size(if self.files.is_mmproj { &in_mmproj } else { published }, default)
    }

    /// Sets how many patches lie on the side of a token.
    pub fn set_merge(&mut self, merge: usize) -> Result<()> {
        self.merge = merge;
        if merge > 16 {
            Err(self.files.refuse(format_args!("tokens of {merge} × {merge} patches are too large")))
        } else {
            Ok(())
        }
    }

    /// A tensor's name in the files.
    pub fn name(&self, published: &str) -> String {
        let renames = self.family.mmproj_names.iter().filter(|_| self.files.is_mmproj);
        renames.fold(published.into(), |name: String, (from, to)| name.replace(from, to))
    }

    pub fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.files.matrix(&self.name(&format!("{module}.weight")), rows, cols)
    }

    /// All values of a small tensor.
    pub fn values(&self, name: &str, rows: usize, cols: usize) -> Result<Vec<f32>> {
        self.files.rows(&self.name(name), [rows, cols], 0..rows)
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Vector> {
        self.values(name, 1, len).map(Vector::from)
    }

    /// Ends the pass before, and starts one whose first buffers are its ports.
    pub fn begin(&mut self, kind: PassKind) {
        let mut program = Program::default();
        let patches = if matches!(kind, PassKind::Projector(_)) { self.merge.pow(2) } else { 1 };
        program.buffer(patches * self.sizes.width, F32);
        match kind {
            PassKind::Patches => _ = program.buffer(self.sizes.pixels(), Bf16),
            PassKind::Projector(_) => _ = program.buffer(self.text_width, F32),
            PassKind::Block => {}
        }
        self.passes.push(TowerPass { kind, program });
    }

    fn program(&mut self) -> &mut Program {
        &mut self.passes.last_mut().expect("a pass has begun").program
    }

    pub fn buffer(&mut self, width: usize, precision: Precision) -> Buf {
        self.program().buffer(width, precision)
    }

    pub fn push(&mut self, op: Op) {
        self.program().ops.push(op);
    }

    /// The first pass. `kernel` has, for each output, the channels of each pixel side by side.
    pub fn embed_patches(&mut self, kernel: &[f32], bias: Option<Vector>) -> Result<()> {
        let bytes = Vec::from_iter(kernel.iter().flat_map(|value| value.to_le_bytes()));
        let kernel = Matrix::new(Format::F32, self.sizes.width, self.sizes.pixels(), bytes.into(), Vector::default());
        let weights = vec![kernel.map_err(|why| self.files.refuse(why))?];
        self.begin(PassKind::Patches);
        self.push(Op::Linear(Linear { input: Tower::PORT, weights, bias, out: Tower::HIDDEN, add: Some(1.0) }));
        Ok(())
    }

    /// A convolution's kernel for [`Self::embed_patches`]. An image is the same in all its `frames`, so they add up.
    pub fn kernel(&self, name: &str, frames: usize) -> Result<Vec<f32>> {
        let (Sizes { width, patch, .. }, pixels) = (self.sizes, self.sizes.pixels());
        let stored = self.values(name, width, frames * pixels)?;
        let mut kernel = vec![0.0; width * pixels];
        for (index, plane) in stored.chunks(patch * patch).enumerate() {
            let (output, channel) = (index / frames / 3, index / frames % 3);
            kernel[output * pixels + channel..].iter_mut().step_by(3).zip(plane).for_each(|(sum, value)| *sum += value);
        }
        Ok(kernel)
    }

    /// Of each of the `groups` in a row of the hidden states.
    pub fn layer_norm(&mut self, module: &str, groups: usize) -> Result<Buf> {
        let width = self.program().buffers[Tower::HIDDEN.0].width;
        let [weight, bias] = ["weight", "bias"].map(|leaf| self.vector(&format!("{module}.{leaf}"), width / groups));
        let out = self.buffer(width, Bf16);
        self.push(Op::LayerNorm(LayerNorm {
            input: Tower::HIDDEN,
            weight: weight?,
            bias: bias?,
            eps: self.eps,
            groups,
            out,
        }));
        Ok(out)
    }

    /// Projects `input` by some modules with biases, each with the places of its rows, into a buffer of its own.
    pub fn project(&mut self, input: Buf, modules: &[&str], places: &Places) -> Result<Buf> {
        let (rows, cols) = (places.iter().flatten().count(), self.program().buffers[input.0].width);
        let (mut weights, mut bias) = (Vec::new(), Vec::new());
        for module in modules {
            weights.push(padding::rows(&self.matrix(module, rows, cols)?, places));
            bias.extend(padding::values(&self.vector(&format!("{module}.bias"), rows)?, places));
        }
        let out = self.buffer(bias.len(), F32);
        self.push(Op::Linear(Linear { input, weights, bias: Some(bias.into()), out, add: None }));
        Ok(out)
    }

    /// Projects `input`, whose runs of `len` values are padded, by a module with a bias. It adds to the hidden states,
    /// and replaces what any other `out` holds.
    pub fn project_out(&mut self, input: Buf, module: &str, [len, padded]: [usize; 2], out: Buf) -> Result<()> {
        let [cols, rows] = [input, out].map(|buf| self.program().buffers[buf.0].width);
        let weights = vec![padding::columns(&self.matrix(module, rows, cols / padded * len)?, len, padded)];
        let bias = Some(self.vector(&format!("{module}.bias"), rows)?);
        self.push(Op::Linear(Linear { input, weights, bias, out, add: (out == Tower::HIDDEN).then_some(1.0) }));
        Ok(())
    }

    /// `down(gelu(up(input)))`.
    pub fn mlp(&mut self, input: Buf, [up, down]: [&str; 2], width: usize, exact: bool, out: Buf) -> Result<()> {
        let padded = width.next_multiple_of(64);
        let input = self.project(input, &[up], &padding::runs(1, &padding::in_order(width), padded))?;
        let activated = self.buffer(padded, Bf16);
        self.push(Op::Gelu(Gelu { input, width: padded, exact, out: activated }));
        self.project_out(activated, down, [width, padded], out)
    }

    /// Bidirectional attention over padded heads. With `axial` RoPE, which is a base and two axes, half of the pairs
    /// follow each axis.
    pub fn attend(&mut self, input: Buf, axial: Option<(f64, [u8; 2])>, qk_norm: Option<QkNorm>, scale: f32) -> Buf {
        let (heads, dim, pairs) = (self.sizes.heads, self.sizes.padded_head_dim(), self.sizes.head_dim() / 4);
        let turns = axial.into_iter().flat_map(|(base, axes)| {
            let frequency = move |pair: usize| (base as f32).powf(pair as f32 / pairs as f32).recip();
            axes.into_iter().flat_map(move |axis| (0..pairs).map(move |pair| (frequency(pair), axis)))
        });
        let (frequencies, axes): (Vec<f32>, Vec<u8>) = turns.unzip();
        let out = self.buffer(heads * dim, Bf16);
        self.push(Op::Attention(Attention {
            kv_dtype: spillway_ir::CacheDtype::Half,
            input,
            heads,
            keys_are_values: false,
            qk_norm,
            rope: Rope { frequencies: frequencies.into(), scale: 1.0 },
            images: ImageAttention { axes, bidirectional: true },
            temperature: None,
            kv: KvHeads { heads, key_dim: dim, value_dim: dim },
            scale,
            window: None,
            drafts: false,
            indexer: None,
            sinks: None,
            output_gate: None,
            out,
        }));
        out
    }

    /// A pre-norm block with LayerNorms and biases, as two passes. `qkv` is one module or three.
    pub fn block(&mut self, modules: BlockModules<'_>, axial: Option<(f64, [u8; 2])>) -> Result<()> {
        let (BlockModules { norms, qkv, attention_out, mlp }, sizes) = (modules, self.sizes);
        let dims @ [dim, padded] = [sizes.head_dim(), sizes.padded_head_dim()];
        self.begin(PassKind::Block);
        let normed = self.layer_norm(norms[0], 1)?;
        let heads = padding::runs(3 * sizes.heads / qkv.len(), &padding::in_order(dim), padded);
        let projected = self.project(normed, qkv, &heads)?;
        let attended = self.attend(projected, axial, None, (dim as f32).powf(-0.5));
        self.project_out(attended, attention_out, dims, Tower::HIDDEN)?;
        self.begin(PassKind::Block);
        let normed = self.layer_norm(norms[1], 1)?;
        self.mlp(normed, mlp, sizes.mlp, false, Tower::HIDDEN)
    }

    /// The base of axial RoPE.
    pub fn rope_base(&self, default: f64) -> Result<f64> {
        let section = self.settings.section("rope_parameters")?;
        section.map_or(Ok(default), |section| section.positive("rope_theta", Some(default)))
    }

    /// The processor's mean and deviation of each channel. The defaults map pixels to [-1, 1].
    pub fn normalization(&self) -> Result<[[f32; 3]; 2]> {
        let read = |key: &str| match self.files.is_mmproj {
            true => self.settings.get(&format!("clip.vision.{key}")),
            false => self.files.processor.get(key),
        };
        self.files.processor.only("do_normalize", &[true])?;
        let [mean, deviation]: [[f32; 3]; 2] =
            [read("image_mean")?, read("image_std")?].map(|it| it.unwrap_or([0.5; 3]));
        if deviation.iter().all(|&it| it > 0.0) {
            Ok([mean, deviation])
        } else {
            Err(self.files.refuse("image_std must be positive"))
        }
    }

    pub fn finish(
        self,
        positions: PositionTable,
        resizing: Resizing,
        [mean, deviation]: [[f32; 3]; 2],
    ) -> Result<Vision> {
        let Self { files, merge, passes, sizes, .. } = self;
        ["do_resize", "do_rescale"].iter().try_for_each(|key| files.processor.only(key, &[true]))?;
        let preprocessor = Preprocessor { resizing, patch: sizes.patch, merge, mean, deviation };
        let max_patches = preprocessor.max_tile_tokens() * merge * merge;
        if !(1..=MAX_PATCHES).contains(&max_patches) {
            return Err(files.refuse(format_args!("a tile may have 1 to {MAX_PATCHES} patches, not {max_patches}")));
        }
        let tower = Tower { passes, merge, max_patches, positions }.into();
        Ok(Vision { tower, preprocessor, mrope: false, bidirectional: false })
    }
}

pub struct BlockModules<'a> {
    pub norms: [&'a str; 2],
    pub qkv: &'a [&'a str],
    pub attention_out: &'a str,
    pub mlp: [&'a str; 2],
}
