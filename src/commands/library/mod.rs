//! The commands that manage models: `pull`, `list` and `rm` on disk, and `ps` and `unload` in a running server.

pub mod list;
pub mod ps;
pub mod pull;
pub mod rm;
pub mod unload;
