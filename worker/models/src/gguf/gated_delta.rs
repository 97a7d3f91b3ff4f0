//! The keys of Gated DeltaNet, which GGUF files under `ssm`.

use spillway_checkpoint::{Fusion, Result};

use super::{INTERLEAVED_HEADS, Mapping, Reader, WriteResult, Writer, inexpressible};

const VALUES: &str = "ssm.inner_size";

pub const GATED_DELTA: Mapping = Mapping::Custom { read, write: |writer| write(writer, false) };

/// No key says which output gate an architecture has.
pub const GATED_DELTA_WITH_SIGMOID: Mapping = Mapping::Custom {
    read: |reader| read(reader).map(|()| reader.config["output_gate_type"] = "sigmoid".into()),
    write: |writer| write(writer, true),
};

impl Reader<'_> {
    /// Sets the number of a recurrent layer's value heads, and their size. Returns that number, and their total width.
    pub fn ssm_heads(&mut self, count: &str, size: &str) -> Result<[usize; 2]> {
        let (heads, values) = (self.size("ssm.time_step_rank", count, None)?, self.keys.size(VALUES, None)?);
        if !values.is_multiple_of(heads) {
            return Err(self.keys.refuse(VALUES, format_args!("it must divide among the {heads} value heads")));
        }
        self.config[size] = (values / heads).into();
        Ok([heads, values])
    }
}

fn read(reader: &mut Reader<'_>) -> Result<()> {
    let key_heads = reader.size("ssm.group_count", "linear_num_key_heads", None)?;
    let key_dim = reader.size("ssm.state_size", "linear_key_head_dim", None)?;
    let [heads, values] = reader.ssm_heads("linear_num_value_heads", "linear_value_head_dim")?;
    let interleaved = reader.architecture.schema.gguf.interleaved_value_heads;
    reader.keys.expect_neutral("ssm.v_head_reordered", interleaved.into())?;
    reader.config[INTERLEAVED_HEADS] = (interleaved && heads != key_heads).into();
    reader.size("ssm.conv_kernel", "linear_conv_kernel_dim", None)?;
    reader.size("full_attention_interval", "full_attention_interval", Some(4))?;
    reader.storage.fusions.extend([
        Fusion::stacked("attn_qkv_gate", &[("attn_qkv", 2 * key_heads * key_dim + values), ("attn_gate", values)]),
        Fusion::stacked("ssm_beta_alpha", &[("ssm_beta", heads), ("ssm_alpha", heads)]),
    ]);
    reader.layer_types("attention.recurrent_layers", "linear_attention")
}

fn write(writer: &mut Writer<'_>, sigmoid_gate: bool) -> WriteResult {
    let (config, recurrent) = (writer.config(), writer.blocks_with("linear_attn.A_log"));
    if !recurrent.contains(&true) {
        return inexpressible("this family without a DeltaNet layer");
    }
    if config.value("output_gate_type").is_some_and(|gate| gate == "sigmoid") != sigmoid_gate {
        return inexpressible("this output_gate_type");
    }
    writer.size("ssm.conv_kernel", "linear_conv_kernel_dim")?;
    writer.size("ssm.state_size", "linear_key_head_dim")?;
    writer.size("ssm.group_count", "linear_num_key_heads")?;
    writer.size("ssm.time_step_rank", "linear_num_value_heads")?;
    writer.keys.set(VALUES, config.size("linear_num_value_heads", None)? * config.size("linear_value_head_dim", None)?);
    // Older engines read only the interval.
    writer.keys.set("full_attention_interval", recurrent.iter().take_while(|&&recurrent| recurrent).count() + 1);
    writer.keys.set("attention.recurrent_layers", recurrent);
    Ok(())
}
