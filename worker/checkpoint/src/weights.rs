//! Tensors as the weights that ops take. Every request states the shape it expects.

use spillway_ir::{Matrix, Mlp, Vector};

use crate::safetensors::quantized::{Rows, Shape};
use crate::safetensors::tensor::Tensor;
use crate::{Checkpoint, Error, ExpertStorage, Result, views};

impl Checkpoint {
    pub fn contains(&self, name: &str) -> bool {
        self.codes(name).is_some() || self.gguf.as_ref().is_some_and(|gguf| gguf.contains(name))
    }

    /// Reads a small tensor, flattened.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        let values = self.read_vector(name, shape)?;
        self.record_vector(name, shape, &values);
        Ok(values)
    }

    /// Reads a vector that stands for a setting. It is no weight, so a conversion does not copy it.
    pub fn constant(&self, name: &str, len: usize) -> Result<Vector> {
        self.read_vector(name, &[len])
    }

    fn read_vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        if let Some(gguf) = &self.gguf {
            return gguf.vector(name, shape);
        }
        let tensor = self.tensor(name)?;
        tensor.expect_shape(shape)?;
        Ok(tensor.floats()?.into())
    }

    /// A matrix that is stored alone, or else cut out of the tensor that the schema fuses it into.
    pub fn matrix(&self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let fusions = if self.contains(name) { Vec::new() } else { (self.schema.fusions)(&self.config)? };
        for fusion in fusions {
            if let Some((layer, member)) = fusion.member_of(name) {
                let whole = self.read_matrix(&format!("{layer}{}.weight", fusion.name), fusion.rows(), cols)?;
                return Ok(self.record_stored_as(name, views::row_runs(&whole, &fusion.split(member)), whole.format));
            }
        }
        Ok(self.record_matrix(name, self.read_matrix(name, rows, cols)?))
    }

    pub(crate) fn read_matrix(&self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        match (&self.gguf, self.q4nx) {
            (Some(gguf), _) => gguf.matrix(name, rows, cols),
            (_, Some(order)) => self.q4nx_matrix(order, name, rows, cols),
            _ => self.stack(name, Shape { leading: &[], rows, cols })?.matrix(0, Rows::all(rows)),
        }
    }

    /// Reads a small matrix of any format, flattened.
    pub fn decoded(&self, name: &str, rows: usize, cols: usize) -> Result<Vector> {
        let matrix = self.matrix(name, rows, cols)?;
        let mut values = vec![0.0; rows * cols];
        let read = values.chunks_mut(cols).enumerate().try_for_each(|(row, out)| matrix.read_row(row, out));
        read.map_err(|error| Error::new(&self.folder, format!("tensor {name} is unreadable: {error}")))?;
        Ok(values.into())
    }

    /// Any `gate_proj`, and the `up_proj` and `down_proj` of a module, without their biases.
    pub fn mlp(&self, module: &str, hidden: usize, width: usize) -> Result<Mlp> {
        let [gate, up, down] = projections(module, "weight");
        let gate = self.schema.gated_mlps.then(|| self.matrix(&gate, width, hidden)).transpose()?;
        Ok(mlp_of(gate, self.matrix(&up, width, hidden)?, self.matrix(&down, hidden, width)?))
    }

    pub fn mlp_biases(&self, module: &str, hidden: usize, width: usize) -> Result<[Vector; 3]> {
        let [gate, up, down] = projections(module, "bias");
        Ok([self.vector(&gate, &[width])?, self.vector(&up, &[width])?, self.vector(&down, &[hidden])?])
    }

    /// The experts of a module, whether they are stored one by one or fused, without their biases.
    pub fn experts(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<Mlp>> {
        let named = |experts: Vec<Mlp>| {
            let experts = experts.into_iter().enumerate().map(|(index, mlp)| {
                let names = projections(&format!("{module}.{index}"), "weight");
                Mlp {
                    gate: mlp.gate.map(|gate| self.record_matrix(&names[0], gate)),
                    up: self.record_matrix(&names[1], mlp.up),
                    down: self.record_matrix(&names[2], mlp.down),
                    ..mlp
                }
            });
            experts.collect()
        };
        if let Some(gguf) = &self.gguf {
            return gguf.experts(module, count, hidden, width).map(named);
        }
        if fused(module, "").iter().any(|name| self.contains(name)) {
            return self.fused_experts(module, count, hidden, width).map(named);
        }
        let mut experts: Vec<Mlp> = Vec::new();
        for index in 0..count {
            experts.push(self.mlp(&format!("{module}.{index}"), hidden, width)?);
            let [wanted, found] = [0, index].map(|index| experts[index].matrices().map(|matrix| matrix.format.name()));
            if let Some(part) = (0..found.len()).find(|&part| found[part] != wanted[part]) {
                let name = &projections(&format!("{module}.{index}"), "weight")[part];
                let (tensor, _) = self.codes(name).ok_or_else(|| self.missing(name))?;
                let (found, wanted) = (found[part], wanted[part]);
                return Err(
                    tensor.refuse(format_args!("is {found}, but must be {wanted} like the layer's first expert"))
                );
            }
        }
        Ok(experts)
    }

    pub fn expert_biases(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<[Vector; 3]>> {
        let experts = self.read_expert_biases(module, count, hidden, width)?;
        for (index, biases) in experts.iter().enumerate() {
            for (name, bias) in projections(&format!("{module}.{index}"), "bias").iter().zip(biases) {
                self.record_vector(name, &[bias.len()], bias);
            }
        }
        Ok(experts)
    }

    fn read_expert_biases(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<[Vector; 3]>> {
        if let Some(gguf) = &self.gguf {
            return gguf.expert_biases(module, count, hidden, width);
        }
        if !fused(module, "").iter().any(|name| self.contains(name)) {
            return (0..count).map(|index| self.mlp_biases(&format!("{module}.{index}"), hidden, width)).collect();
        }
        let ([gate_up, down], height) = (fused(module, "_bias"), width.saturating_mul(2));
        let (gate_up, down) =
            (self.read_vector(&gate_up, &[count, height])?, self.read_vector(&down, &[count, hidden])?);
        let halves = Rows::halves(width, self.interleaves_experts());
        let expert = |index: usize| {
            let [gate, up] = halves.map(|rows| rows.indices().map(|row| gate_up[index * height + row]).collect());
            [gate, up, down[index * hidden..][..hidden].into()]
        };
        Ok((0..count).map(expert).collect())
    }

    fn interleaves_experts(&self) -> bool {
        self.schema.experts == ExpertStorage::Interleaved
    }

    fn fused_experts(&self, module: &str, count: usize, hidden: usize, width: usize) -> Result<Vec<Mlp>> {
        let stack = |name: &str, rows, cols| {
            let shape = Shape { leading: &[count], rows, cols };
            let is_transposed = |tensor: &Tensor| match self.schema.experts {
                ExpertStorage::FusedEitherWay => rows != cols && tensor.shape == [count, cols, rows],
                _ => self.interleaves_experts(),
            };
            let transposed = self.tensors.get(name).is_some_and(is_transposed);
            if transposed { self.transposed_stack(name, shape) } else { self.stack(name, shape) }
        };
        let [gate_up, down] = fused(module, "");
        if !self.schema.gated_mlps {
            let (up, down) = (stack(&format!("{module}.up_proj"), width, hidden)?, stack(&down, hidden, width)?);
            let expert = |at| Ok(Mlp::ungated(up.matrix(at, Rows::all(width))?, down.matrix(at, Rows::all(hidden))?));
            return (0..count).map(expert).collect();
        }
        let (gate_up, down) = (stack(&gate_up, width.saturating_mul(2), hidden)?, stack(&down, hidden, width)?);
        let [gate, up] = Rows::halves(width, self.interleaves_experts());
        let expert = |index| {
            Ok(Mlp::new(
                gate_up.matrix(index, gate)?,
                gate_up.matrix(index, up)?,
                down.matrix(index, Rows::all(hidden))?,
            ))
        };
        (0..count).map(expert).collect()
    }

    /// A tensor, which from here on counts as used.
    pub(crate) fn take(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name).inspect(|_| self.used.insert(name))
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.take(name).ok_or_else(|| self.missing(name))
    }

    pub(crate) fn missing(&self, name: &str) -> Error {
        let name = [self.prefix, name].concat();
        Error::new(&self.folder, format!("tensor {name} is missing from the weights, but config.json calls for it"))
    }
}

pub(crate) fn mlp_of(gate: Option<Matrix>, up: Matrix, down: Matrix) -> Mlp {
    match gate {
        Some(gate) => Mlp::new(gate, up, down),
        None => Mlp::ungated(up, down),
    }
}

fn projections(module: &str, leaf: &str) -> [String; 3] {
    ["gate", "up", "down"].map(|part| format!("{module}.{part}_proj.{leaf}"))
}

fn fused(module: &str, suffix: &str) -> [String; 2] {
    ["gate_up", "down"].map(|part| format!("{module}.{part}_proj{suffix}"))
}
