//! Merges a PEFT LoRA adapter: each matrix that it targets becomes `W + scale · B · A`, made as it is read.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use spillway_ir::{Blob, Format, Matrix, Op};

use crate::canonical::CanonicalModel;
use crate::{Error, Result, views};

/// Settings under which an adapter is more than that sum, or has a scale for each matrix. They must be off or empty.
const UNSUPPORTED: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "lora_bias",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];
/// Initializations that change the base weights too, so that the adapter fits only its own copy of them.
const CHANGES_THE_BASE: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];
const REMEDY: &str = "merge it with PEFT's merge_and_unload()";

impl CanonicalModel {
    /// `folder` has adapter_config.json and adapter_model.safetensors.
    pub fn merge_lora(&mut self, folder: &Path) -> Result<()> {
        let scale = read_scale(&folder.join("adapter_config.json"))?;
        let path = folder.join("adapter_model.safetensors");
        let refuse = |why: String| Error::new(format_args!("{}: {why}", path.display()));
        let bytes = fs::read(&path).map_err(Error::io("read", &path))?;
        let tensors = SafeTensors::deserialize(&bytes).map_err(|error| refuse(error.to_string()))?;
        let mut pairs = BTreeMap::<String, [Option<Matrix>; 2]>::new();
        for (name, tensor) in BTreeMap::from_iter(tensors.tensors()) {
            let side = |(index, end): (usize, &str)| Some((index, name.strip_suffix(end)?));
            let found =
                [".lora_A.weight", ".lora_B.weight"].into_iter().enumerate().find_map(side).zip(floats(&tensor));
            let Some(((side, module), matrix)) = found else {
                return Err(refuse(format!("{name} is no lora_A or lora_B matrix of floats; {REMEDY}")));
            };
            let prefixes = ["base_model.model.", "model.", "language_model."];
            let module = prefixes.into_iter().fold(module, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
            pairs.entry(format!("{module}.weight")).or_default()[side] = Some(matrix);
        }
        if pairs.is_empty() {
            return Err(refuse("it holds no tensors".into()));
        }
        let mut merged = HashMap::new();
        for (name, pair) in pairs {
            let Some(base) = self.get(&name).filter(|weight| !weight.is_vector).map(|weight| &weight.matrix) else {
                return Err(refuse(format!(
                    "the model has no matrix {name} of its own; if it is the adapter's base, {REMEDY}"
                )));
            };
            let [Some(a), Some(b)] = pair else { return Err(refuse(format!("{name} lacks its lora_A or its lora_B"))) };
            if (b.rows, b.cols, a.cols) != (base.rows, a.rows, base.cols) {
                let sizes = format!("{} × {} here, and {} × {} in the model", b.rows, a.cols, base.rows, base.cols);
                return Err(refuse(format!(
                    "{name} is {sizes}, or its ranks differ, so the adapter is another model's"
                )));
            }
            merged.insert(name, (base.data.is_derived(), sum(base, &a, b, scale(a.rows))?));
        }
        self.replace(merged);
        Ok(())
    }

    /// Each new matrix comes with whether the old one was a view of what is stored.
    fn replace(&mut self, mut merged: HashMap<String, (bool, Matrix)>) {
        for weight in &mut self.weights {
            if let Some((_, matrix)) = merged.get(&weight.name) {
                weight.matrix = matrix.clone();
            }
        }
        for own in self.program.ops.iter_mut().flat_map(Op::matrices_mut).flatten() {
            let Some((name, (is_view, matrix))) = own.names.last().and_then(|name| merged.remove_entry(name)) else {
                continue;
            };
            // Only what both read in place is known to be laid out alike.
            if is_view || own.data.is_derived() || (own.rows, own.cols) != (matrix.rows, matrix.cols) {
                merged.insert(name, (is_view, matrix));
            } else {
                *own = matrix;
            }
        }
        self.program_lacks_adapter = !merged.is_empty();
    }
}

/// The factor of `B · A`, by its rank.
fn read_scale(path: &Path) -> Result<impl Fn(usize) -> f32 + use<>> {
    let refuse = |why: String| Error::new(format_args!("{}: {why}", path.display()));
    let text = fs::read_to_string(path).map_err(Error::io("read", path))?;
    let config: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|it| refuse(it.to_string()))?;
    let is_off = |name: &str| ["null", "false", "{}", "[]"].contains(&config[name].to_string().as_str());
    let start = config["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
    let fault = UNSUPPORTED.into_iter().find(|name| !is_off(name));
    let fault = fault.or(CHANGES_THE_BASE.iter().any(|kind| start.starts_with(kind)).then_some("init_lora_weights"));
    if let Some(name) = (config["peft_type"] != "LORA").then_some("peft_type").or(fault) {
        return Err(refuse(format!("{name} is {}, which is not supported; {REMEDY}", config[name])));
    }
    let alpha = config["lora_alpha"].as_f64().ok_or_else(|| refuse("it gives no lora_alpha".into()))? as f32;
    let is_stabilized = config["use_rslora"] == true;
    Ok(move |rank: usize| alpha / if is_stabilized { (rank as f32).sqrt() } else { rank as f32 })
}

fn floats(tensor: &TensorView<'_>) -> Option<Matrix> {
    let format = match tensor.dtype() {
        Dtype::F32 => Format::F32,
        Dtype::F16 => Format::F16,
        Dtype::BF16 => Format::Bf16,
        _ => return None,
    };
    let &[rows, cols] = tensor.shape() else { return None };
    Matrix::new(format, rows, cols, Blob::shared(tensor.data().to_vec()), Default::default()).ok()
}

fn sum(base: &Matrix, a: &Matrix, b: Matrix, scale: f32) -> Result<Matrix> {
    let (own, cols, a) = (base.clone(), base.cols, views::read(a, 0..a.rows)?);
    let data = Blob::derived(base.rows, cols * size_of::<f32>(), move |first, out| {
        let (mut values, mut factors) = (vec![0.0; cols], vec![0.0; b.cols]);
        for (row, out) in (first..).zip(out.chunks_mut(cols * size_of::<f32>())) {
            own.read_row(row, &mut values)?;
            b.read_row(row, &mut factors)?;
            for (factor, direction) in factors.iter().zip(a.chunks(cols)) {
                values.iter_mut().zip(direction).for_each(|(value, part)| *value += scale * factor * part);
            }
            out.as_chunks_mut().0.iter_mut().zip(&values).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
        }
        Ok(())
    });
    Ok(Matrix { format: Format::F32, data, scales: Default::default(), ..base.clone() })
}
