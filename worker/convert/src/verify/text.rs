//! A verification as people read it.

use std::fmt;

use super::{Outputs, Report, TypeErrors};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Verification {}", if self.passed { "passed" } else { "failed" })?;
        for TypeErrors { format, tensors, error, worst_error, worst_tensor } in &self.tensors {
            write!(f, "\n  {format:<9} {tensors:>6} {}, ", if *tensors == 1 { "tensor" } else { "tensors" })?;
            if *worst_error == 0.0 {
                f.write_str("exact")?;
            } else {
                write!(f, "off by {:.3}%, and at most {:.3}% in {worst_tensor}", 100.0 * error, 100.0 * worst_error)?;
            }
        }
        if let Some(Outputs { prompts, tokens, kl_divergence, kl_limit, top1_agreement, .. }) = &self.outputs {
            let agreement = 100.0 * top1_agreement;
            write!(f, "\n  KL divergence {kl_divergence:.4} (limit {kl_limit:.4}), top-1 agreement {agreement:.1}%")?;
            write!(f, ", over {tokens} tokens of {prompts} prompts")?;
        }
        if let Some(Outputs { prompt_spread, source_prompt_spread, .. }) = &self.outputs {
            write!(f, "\n  Different prompts set its outputs {prompt_spread:.4} apart, ")?;
            write!(f, "and the source's {source_prompt_spread:.4}")?;
        }
        let lines = [("Skipped", &self.skipped), ("Warning", &self.warnings), ("Fault", &self.faults)];
        let mut lines = lines.iter().flat_map(|(kind, lines)| lines.iter().map(move |line| (kind, line)));
        lines.try_for_each(|(kind, line)| write!(f, "\n  {kind}: {}", line.replace(char::is_control, " ")))
    }
}
