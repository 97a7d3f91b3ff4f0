//! Tensors as the weights that ops take. Every request states the shape it expects.

use spillway_backend::{FP8_BLOCK, Format, Matrix, Mlp, Vector};

use crate::tensor::Tensor;
use crate::{Checkpoint, Error, Result, Settings, names};

pub(crate) fn check_quantization(config: &Settings) -> Result<()> {
    let Some(settings) = config.section("quantization_config")? else { return Ok(()) };
    let remedy = "only unquantized and block-FP8 checkpoints are supported";
    if settings.get::<String>("quant_method")?.as_deref() != Some("fp8") {
        return Err(settings.refuse("quant_method", remedy));
    }
    settings.only("fmt", &["e4m3"])?;
    if settings.get("weight_block_size")? != Some([FP8_BLOCK; 2]) {
        return Err(settings.refuse("weight_block_size", format_args!("only {:?} is supported", [FP8_BLOCK; 2])));
    }
    Ok(())
}

impl Checkpoint {
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Reads a small tensor, flattened.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        let tensor = self.tensor(name)?;
        tensor.expect_shape(shape)?;
        Ok(tensor.floats()?.into())
    }

    pub fn matrix(&self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.stack(name, &[], rows, cols)?.rows(0, rows)
    }

    /// The `gate_proj`, `up_proj` and `down_proj` of a module.
    pub fn mlp(&self, module: &str, hidden: usize, width: usize) -> Result<Mlp> {
        let [gate, up, down] = projections(module);
        self.expect_alike(&up, &gate)?;
        Ok(Mlp::new(
            self.matrix(&gate, width, hidden)?,
            self.matrix(&up, width, hidden)?,
            self.matrix(&down, hidden, width)?,
        ))
    }

    /// The experts of a module, whether they are stored one by one or fused.
    pub fn experts(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<Mlp>> {
        let fused = [format!("{module}.gate_up_proj"), format!("{module}.down_proj")];
        if fused.iter().any(|name| self.contains(name)) {
            return self.fused_experts(&fused, count, hidden, width);
        }
        let first = projections(&format!("{module}.0"));
        let expert = |index| {
            let module = format!("{module}.{index}");
            projections(&module).iter().zip(&first).try_for_each(|(name, first)| self.expect_alike(name, first))?;
            self.mlp(&module, hidden, width)
        };
        (0..count).map(expert).collect()
    }

    fn fused_experts(&self, names: &[String; 2], count: usize, hidden: usize, width: usize) -> Result<Vec<Mlp>> {
        let gate_up = self.stack(&names[0], &[count], width.saturating_mul(2), hidden)?;
        let down = self.stack(&names[1], &[count], hidden, width)?;
        let expert = |index| {
            Ok(Mlp::new(
                gate_up.rows(2 * index * width, width)?,
                gate_up.rows((2 * index + 1) * width, width)?,
                down.rows(index * hidden, hidden)?,
            ))
        };
        (0..count).map(expert).collect()
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            Error::new(&self.folder, format!("tensor {name} is missing from the weights, but config.json calls for it"))
        })
    }

    fn expect_alike(&self, name: &str, model: &str) -> Result<()> {
        let (model, tensor) = (self.tensor(model)?, self.tensor(name)?);
        if tensor.dtype != model.dtype {
            let (found, wanted) = (tensor.dtype, model.dtype);
            return Err(tensor.refuse(format_args!("is {found}, but must be {wanted} like {}", model.name)));
        }
        Ok(())
    }

    fn stack(&self, name: &str, leading: &[usize], height: usize, cols: usize) -> Result<Stack<'_>> {
        let tensor = self.tensor(name)?;
        let format = tensor.format()?;
        tensor.expect_shape(&[leading, &[height, cols]].concat())?;
        let mut scales = Vec::new();
        if format == Format::Fp8Block {
            let found = names::scales(name).find_map(|name| self.tensors.get(&name)).ok_or_else(|| {
                tensor.refuse(format_args!("is FP8, but its block scales {}_scale_inv are missing", tensor.name))
            })?;
            found.expect_shape(&[leading, &[height.div_ceil(FP8_BLOCK), cols.div_ceil(FP8_BLOCK)]].concat())?;
            scales = found.scales()?;
        }
        Ok(Stack { tensor, format, height, cols, scales })
    }
}

fn projections(module: &str) -> [String; 3] {
    ["gate", "up", "down"].map(|part| format!("{module}.{part}_proj.weight"))
}

/// Matrices of `height` rows, one after another in a tensor, each with its own grid of block scales.
struct Stack<'a> {
    tensor: &'a Tensor,
    format: Format,
    height: usize,
    cols: usize,
    scales: Vec<f32>,
}

impl Stack<'_> {
    /// Rows that lie within one of the matrices, counted from the top of the stack.
    fn rows(&self, first: usize, rows: usize) -> Result<Matrix> {
        let Self { tensor, format, height, cols, .. } = *self;
        let outside = || tensor.refuse(format_args!("has no {rows} rows from row {first}"));
        let (matrix, row) = first.checked_div(height).map(|matrix| (matrix, first % height)).ok_or_else(outside)?;
        if format == Format::Fp8Block && !row.is_multiple_of(FP8_BLOCK) {
            return Err(tensor.refuse(format_args!(
                "fuses FP8 experts of width {rows}, which is not a multiple of {FP8_BLOCK}; store them one by one"
            )));
        }
        let first_scale = matrix * format.scale_count(height, cols) + format.scale_count(row, cols);
        let scales = self.scales.get(first_scale..first_scale + format.scale_count(rows, cols)).ok_or_else(outside)?;
        let width = format.row_bytes(cols);
        let data = tensor.data.slice(first * width..(first + rows) * width).ok_or_else(outside)?;
        Matrix::new(format, rows, cols, data, scales.into())
            .map_err(|error| tensor.refuse(format_args!("is unusable: {error}")))
    }
}
