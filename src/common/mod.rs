//! What several commands and the supervisor share.

pub mod client;
pub mod credentials;
pub mod download_status;
pub mod library;
pub mod logging;
pub mod model;
pub mod monitoring;
pub mod net;
pub mod report;
