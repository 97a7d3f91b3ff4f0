//! The one model card that all choices of a request are generated with. It can change until any of them has a token.

use std::sync::{Arc, Mutex, PoisonError};

struct Card {
    digest: String,
    is_used: bool,
}

/// Each choice has a clone.
#[derive(Clone)]
pub struct Binding(Arc<Mutex<Card>>);

impl Binding {
    pub fn new(digest: &str) -> Self {
        Self(Arc::new(Mutex::new(Card { digest: digest.into(), is_used: false })))
    }

    pub fn digest(&self) -> String {
        self.edit(|card| card.digest.clone())
    }

    /// Whether the reply may take a token of this card. If so, it keeps the card for good.
    pub fn claim(&self, digest: &str) -> bool {
        self.edit(|card| {
            card.is_used |= card.digest == digest;
            card.digest == digest
        })
    }

    /// Whether the reply has a token of this card.
    pub fn has_used(&self, digest: &str) -> bool {
        self.edit(|card| card.is_used && card.digest == digest)
    }

    /// Whether the reply has left the card `from`, now or through another choice.
    pub fn rebind(&self, from: &str, to: String) -> bool {
        self.edit(|card| {
            if card.digest == from && !card.is_used {
                card.digest = to;
            }
            card.digest != from
        })
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Card) -> T) -> T {
        edit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
