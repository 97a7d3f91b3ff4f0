//! What a new scheduler is told of how long models have been served, in the metadata of the calls that it gets.

use std::time::Duration;

use prost::Message;
use tonic::metadata::{MetadataMap, MetadataValue};

use crate::ModelOrder;

const MODEL_ORDER: &str = "spillway-seniority-bin";
const SERVED_FOR: &str = "spillway-served-for-ms";
/// Well within what gRPC allows for all of a call's metadata.
const MAX_MODEL_ORDER_BYTES: usize = 4096;

impl ModelOrder {
    /// The newest models are left out if not all fit.
    pub fn write(mut self, metadata: &mut MetadataMap) {
        while self.encoded_len() > MAX_MODEL_ORDER_BYTES {
            self.models.pop();
        }
        metadata.insert_bin(MODEL_ORDER, MetadataValue::from_bytes(&self.encode_to_vec()));
    }

    pub fn read(metadata: &MetadataMap) -> Option<Self> {
        Self::decode(metadata.get_bin(MODEL_ORDER)?.to_bytes().ok()?).ok()
    }
}

/// Says in a worker's `Attach` how long ago it first served.
pub fn write_served_for(time: Duration, metadata: &mut MetadataMap) {
    metadata.insert(SERVED_FOR, (time.as_millis() as u64).into());
}

/// Zero for a worker that has not served yet.
pub fn read_served_for(metadata: &MetadataMap) -> Duration {
    let millis = metadata.get(SERVED_FOR).and_then(|value| value.to_str().ok()?.parse().ok());
    Duration::from_millis(millis.unwrap_or(0))
}
