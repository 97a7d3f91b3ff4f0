//! Q4NX's tensor names, to and from canonical ones.

use crate::{Q4nxSchema, Schema};

fn swap(name: &str, from: &str, to: &str) -> Option<String> {
    name.strip_suffix(from).map(|start| format!("{start}{to}"))
}

impl Q4nxSchema {
    pub fn stored_name(&self, canonical: &str) -> String {
        let name = self.endings.iter().find_map(|(from, to)| swap(canonical, from, to)).unwrap_or(canonical.into());
        if name.starts_with("lm_head.") { name } else { format!("model.{name}") }
    }

    pub(super) fn canonical_name(&self, stored: &str) -> Option<String> {
        let name = Schema::DEFAULT.canonical_name(stored)?;
        Some(self.endings.iter().find_map(|(to, from)| swap(&name, from, to)).unwrap_or(name))
    }

    /// The stored name of a matrix's BF16 copy, if it has one.
    pub fn copy_name(&self, canonical: &str) -> Option<String> {
        let is_copied = self.copied.iter().any(|end| canonical.ends_with(end));
        swap(&self.stored_name(canonical), "weight", "bf16.weight").filter(|_| is_copied)
    }

    /// What [`Self::canonical_name`] makes of that.
    pub(super) fn copy_key(&self, canonical: &str) -> Option<String> {
        self.canonical_name(&self.copy_name(canonical)?)
    }
}
