//! Pins all choices of a request to one model, by its digest. The pin can move until any of them has a token.

use std::sync::{Arc, Mutex, PoisonError};

struct Pinned {
    digest: String,
    is_used: bool,
}

/// Each choice has a clone.
#[derive(Clone)]
pub struct ModelPin(Arc<Mutex<Pinned>>);

impl ModelPin {
    pub fn new(digest: &str) -> Self {
        Self(Arc::new(Mutex::new(Pinned { digest: digest.into(), is_used: false })))
    }

    pub fn digest(&self) -> String {
        self.edit(|pinned| pinned.digest.clone())
    }

    /// Whether the reply may take a token of this model. If so, it keeps the model for good.
    pub fn claim(&self, digest: &str) -> bool {
        self.edit(|pinned| {
            pinned.is_used |= pinned.digest == digest;
            pinned.digest == digest
        })
    }

    /// Whether the reply has a token of this model.
    pub fn has_used(&self, digest: &str) -> bool {
        self.edit(|pinned| pinned.is_used && pinned.digest == digest)
    }

    /// Whether the reply has left the model `from`, now or through another choice.
    pub fn repin(&self, from: &str, to: String) -> bool {
        self.edit(|pinned| {
            if pinned.digest == from && !pinned.is_used {
                pinned.digest = to;
            }
            pinned.digest != from
        })
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Pinned) -> T) -> T {
        edit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
