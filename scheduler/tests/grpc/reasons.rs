//! What the scheduler says when it cannot serve.

use std::time::Duration;

use super::*;

#[tokio::test]
async fn a_request_that_outgrows_a_restarted_worker_is_told_both_lengths() {
    let config = spillway_scheduler::Config { worker_wait: Duration::from_secs(2), ..Default::default() };
    let channel = start_with(config, std::future::pending());
    let mut worker = Worker::serving(&channel).await;
    let (_, events) = generate(&channel, request(997)).await;
    worker.admit().await;
    let capacity = worker.status.capacity.map(|capacity| proto::Capacity { max_model_len: 512, ..capacity });
    let status = proto::WorkerStatus { capacity, ..worker.status.clone() };
    let _successor = Worker::announce(&channel, &proto::ModelMetadata::default(), status).await;

    let finish = events.filter_map(|event| event.unwrap().finish).next().await.unwrap();
    assert_eq!(finish.reason(), FinishReason::Unavailable);
    assert!(finish.message.ends_with("needs a context of 1000 tokens, and the longest is now 512"), "{finish:?}");
}

#[tokio::test]
async fn with_none_serving_a_worker_that_is_here_speaks_before_one_that_was_lost() {
    let (channel, metadata) = (start(), proto::ModelMetadata::default());
    let (lost, here) = (Worker::attach(&channel, "a", &metadata).await, Worker::attach(&channel, "b", &metadata).await);
    let (health, reason) = (Health::Unavailable.into(), "the card fell off the bus".into());
    here.send(Kind::Status(proto::WorkerStatus { health, reason, ..here.status.clone() }));
    drop(lost);
    let state = state_when(&channel, |state| state.health() == Health::Unavailable).await;
    assert_eq!(state.reason, "b: the card fell off the bus");
}
