//! Opens model folders written byte by byte.

mod card;
mod folder;
mod mutations;
mod refusals;
mod weights;
