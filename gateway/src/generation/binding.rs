//! The one model card that all choices of a request are generated with. It can change until any of them has a token.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// By the id of the reply, while any of its choices runs.
static CARDS: Mutex<BTreeMap<String, Card>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Card {
    digest: String,
    is_used: bool,
    choices: usize,
}

/// One choice's hold on its reply's card.
pub struct Binding {
    reply_id: String,
}

fn cards() -> MutexGuard<'static, BTreeMap<String, Card>> {
    CARDS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Binding {
    pub fn new(reply_id: String, digest: &str) -> Self {
        cards().entry(reply_id.clone()).or_insert_with(|| Card { digest: digest.into(), ..Card::default() }).choices +=
            1;
        Self { reply_id }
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
        edit(cards().entry(self.reply_id.clone()).or_default())
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let mut cards = cards();
        if let Some(card) = cards.get_mut(&self.reply_id) {
            card.choices -= 1;
            if card.choices == 0 {
                cards.remove(&self.reply_id);
            }
        }
    }
}
