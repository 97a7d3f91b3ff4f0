//! Receives a request's body within limits of size, time and memory.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::api::{MAX_UPLOAD_BYTES, Quota};
use crate::cluster::{Cluster, Tenant};
use crate::error::{ApiError, Result};

/// Room for the most text, and for the most images in base64.
const MAX_BODY_BYTES: usize = 52 << 20;
/// This much of a body needs no share of [`BUDGET`], so that large uploads cannot shut out small ones.
const FREE_BYTES: usize = 64 << 10;

/// Bytes, for all the bodies that are being received or prepared.
static BUDGET: Semaphore = Semaphore::const_new(MAX_UPLOAD_BYTES);

#[derive(Default)]
struct Upload {
    bytes: Vec<u8>,
    /// Of the budget of all keys, and of that of its own.
    shares: [Option<SemaphorePermit<'static>>; 2],
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Routes get the body in one piece, which keeps its share of the budget until they drop it.
pub async fn receive_body(State(cluster): State<Arc<Cluster>>, request: Request, next: Next) -> Result<Response> {
    if request.body().is_end_stream() {
        return Ok(next.run(request).await);
    }
    let ((head, body), client_timeout) = (request.into_parts(), cluster.config.client_timeout);
    let quota = Quota::of(head.extensions.get::<Tenant>().map_or("", |tenant| &tenant.0));
    let upload = timeout(client_timeout, receive(body, [&BUDGET, &quota.upload_bytes])).await;
    let upload = upload.map_err(|_| ApiError::UploadTooSlow { seconds: client_timeout.as_secs() })??;
    Ok(next.run(Request::from_parts(head, Bytes::from_owner(upload).into())).await)
}

async fn receive(body: Body, budgets: [&'static Semaphore; 2]) -> Result<Upload> {
    let too_large = ApiError::BodyTooLarge { limit: MAX_BODY_BYTES };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large);
    }
    let (mut chunks, mut upload) = (body.into_data_stream(), Upload::default());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| ApiError::BadRequest(format!("the body cannot be read: {error}")))?;
        let size = upload.bytes.len() + chunk.len();
        if size > MAX_BODY_BYTES {
            return Err(too_large);
        }
        let more = size.saturating_sub(upload.bytes.len().max(FREE_BYTES));
        for (budget, held) in budgets.iter().zip(&mut upload.shares) {
            let share = budget.try_acquire_many(more as u32).map_err(|_| ApiError::QueueFull)?;
            match held {
                Some(held) => held.merge(share),
                None => *held = Some(share),
            }
        }
        upload.bytes.extend_from_slice(&chunk);
    }
    Ok(upload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_bodies_share_a_room_that_small_ones_do_not_need() {
        static BUDGET: Semaphore = Semaphore::const_new(3 * FREE_BYTES);
        let of = |chunks| {
            let chunks = std::iter::repeat_with(|| std::io::Result::Ok(vec![0; FREE_BYTES / 2])).take(chunks);
            receive(Body::from_stream(futures_util::stream::iter(chunks)), [&super::BUDGET, &BUDGET])
        };
        let first = of(8).await.unwrap();
        assert!(matches!(of(3).await, Err(ApiError::QueueFull)) && of(2).await.is_ok());
        drop(first);
        assert!(matches!(of(9).await, Err(ApiError::QueueFull)));
        assert_eq!(of(8).await.unwrap().bytes.len(), 4 * FREE_BYTES);
    }
}
