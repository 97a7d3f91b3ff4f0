//! The one model metadata that all choices of a request are generated with. It can change until any of them has a token.

use std::sync::{Arc, Mutex, PoisonError};

struct Metadata {
    digest: String,
    is_used: bool,
}

/// Each choice has a clone.
#[derive(Clone)]
pub struct Binding(Arc<Mutex<Metadata>>);

impl Binding {
    pub fn new(digest: &str) -> Self {
        Self(Arc::new(Mutex::new(Metadata { digest: digest.into(), is_used: false })))
    }

    pub fn digest(&self) -> String {
        self.edit(|metadata| metadata.digest.clone())
    }

    /// Whether the reply may take a token of this card. If so, it keeps the card for good.
    pub fn claim(&self, digest: &str) -> bool {
        self.edit(|metadata| {
            metadata.is_used |= metadata.digest == digest;
            metadata.digest == digest
        })
    }

    /// Whether the reply has a token of this card.
    pub fn has_used(&self, digest: &str) -> bool {
        self.edit(|metadata| metadata.is_used && metadata.digest == digest)
    }

    /// Whether the reply has left the card `from`, now or through another choice.
    pub fn rebind(&self, from: &str, to: String) -> bool {
        self.edit(|metadata| {
            if metadata.digest == from && !metadata.is_used {
                metadata.digest = to;
            }
            metadata.digest != from
        })
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Metadata) -> T) -> T {
        edit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
