//! The gRPC contract between gateway, scheduler and worker. The `.proto` files say what each message means.

mod metadata;
mod metadata_parts;
mod model_order;
mod offer;
mod prefix;
mod security;
mod transport;

#[allow(clippy::large_enum_variant, clippy::doc_lazy_continuation, clippy::doc_overindented_list_items)]
mod generated {
    tonic::include_proto!("spillway.v1");
}

pub use generated::*;
pub use metadata::{MetadataAssembler, MetadataError};
pub use metadata_parts::MetadataParts;
pub use model_order::{read_served_for, write_served_for};
pub use prefix::{ExtraKeys, PrefixPage, prefix_hashes, prefix_pages};
pub use security::{ClusterToken, Refusal, SecureChannel, Security, TlsError, TlsFiles, is_loopback, refusal};
pub use transport::{MAX_MESSAGE_BYTES, STOP_SPREAD, cause, channel, server};

/// The metadata key with which a worker attaches only if no other has its id.
pub const IF_VACANT: &str = "spillway-if-vacant";

/// The name in a worker's `grpc.health.v1` that is serving while it is ready, or a stage that only replacing
/// another can make ready.
pub const ROLLOUT: &str = "rollout";

/// The encoded descriptors of every `.proto` file, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

impl Health {
    /// Whether a completion would succeed.
    pub fn serves(self) -> bool {
        matches!(self, Self::Ok | Self::Degraded)
    }

    /// The word that `/health` uses.
    pub fn label(self) -> &'static str {
        match self {
            Self::Loading => "loading",
            Self::Ok => "ok",
            Self::Degraded => "degraded",
            Self::Unavailable | Self::Unspecified => "unavailable",
        }
    }
}

impl Finish {
    /// A finish with no remedy.
    pub fn new(reason: FinishReason, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), remedy: String::new() }
    }
}
