//! An n-gram table, in one tensor or in one for each head. Its hash's constants are metadata.

use super::Gguf;
use crate::Result;
use crate::ngram::{NgramShape, NgramTable, head_rows, join};

const WHOLE: &str = "per_layer_token_embd.weight";

impl Gguf {
    pub fn ngram_table(&self, NgramShape { tokens, heads, cols }: NgramShape) -> Result<NgramTable> {
        let key = |leaf: &str| format!("{}.ple.{leaf}", self.schema.gguf.name);
        let sizes_key = &key("head_vocab_sizes");
        let constants = |key: &str, count: usize| {
            let found = self.metadata.get::<Vec<u64>>(key)?.filter(|values| values.len() == count);
            found.ok_or_else(|| self.metadata.refuse(key, format_args!("it must hold {count} whole numbers")))
        };
        let (mut offsets, sizes) = (constants(&key("head_offsets"), heads)?, constants(sizes_key, heads)?);
        let part = |head: usize| format!("ple_ngram_embd.{head}.weight");
        let table = match self.tensors.get(&part(0)) {
            None => self.table(WHOLE, cols)?,
            Some(first) => {
                let parts = (0..heads).map(|head| self.table(&part(head), cols)).collect::<Result<Vec<_>>>()?;
                if let Some(short) = (0..heads).find(|&head| (parts[head].rows as u64) < sizes[head]) {
                    let why = format!("tensor {} has only {} rows", part(short), parts[short].rows);
                    return Err(self.metadata.refuse(sizes_key, why));
                }
                offsets = parts
                    .iter()
                    .scan(0, |next, part| Some(std::mem::replace(next, *next + part.rows as u64)))
                    .collect();
                join(&parts).map_err(|why| first.refuse(why))?
            }
        };
        let heads = head_rows(&offsets, &sizes, table.rows)
            .map_err(|why| self.metadata.refuse(sizes_key, format_args!("it {why}")))?;
        Ok(NgramTable { table, multipliers: constants(&key("layer_multipliers"), tokens)?, heads })
    }
}
