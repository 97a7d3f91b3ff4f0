//! Several models and workers behind one scheduler.

use super::*;

fn metadata(name: &str, template: &str) -> proto::ModelMetadata {
    proto::ModelMetadata { name: name.into(), chat_template: Some(template.into()), ..Default::default() }
}

/// As a gateway that has the metadata would ask.
fn asking_for(metadata: &proto::ModelMetadata, request: proto::Request) -> proto::GenerateRequest {
    let (model, metadata_digest) = (metadata.name.clone(), metadata.chunks().remove(0).digest);
    proto::GenerateRequest { request: Some(request), model, metadata_digest, ..Default::default() }
}

fn refusal(event: proto::Event) -> String {
    let finish = event.finish.unwrap();
    assert_eq!(finish.reason(), FinishReason::Unavailable);
    finish.message
}

#[tokio::test]
async fn each_model_has_its_own_metadata_workers_and_health() {
    let channel = start();
    let large = proto::ModelMetadata { tokenizer_json: vec![7; 5 << 20], ..metadata("b", "") };
    let mut second = Worker::attach(&channel, "x", &large).await;
    let mut first = Worker::attach(&channel, "y", &metadata("a", "")).await;
    let named = |model: &str, max_tokens| {
        call(
            &channel,
            proto::GenerateRequest { request: Some(request(max_tokens)), model: model.into(), ..Default::default() },
        )
    };
    let _streams = [named("", 1).await, named("a", 2).await];
    assert_eq!([second.admit().await.request, first.admit().await.request], [Some(request(1)), Some(request(2))]);
    assert_eq!(refusal(named("c", 1).await.0), "no worker serves that model");

    drop(first);
    let state = state_when(&channel, |state| {
        state.workers.get(1).is_some_and(|w| w.model == "a") && state.queued_requests == 1
    })
    .await;
    let models: Vec<_> = state.models.iter().map(|model| (&*model.name, model.health(), model.max_model_len)).collect();
    assert_eq!(models, [("a", Health::Unavailable, CONTEXT), ("b", Health::Ok, CONTEXT)]);
    assert_eq!(state.health(), Health::Degraded);

    let fetch = async |digest: &str| {
        SchedulerClient::new(channel.clone()).get_model_card(proto::GetMetadataRequest { digest: digest.into() }).await
    };
    let chunks = fetch(&state.models[1].metadata_digest).await.unwrap().into_inner();
    assert!(chunks.map(Result::unwrap).collect::<Vec<_>>().await == large.chunks());
    assert_eq!(fetch("stale").await.unwrap_err().code(), tonic::Code::NotFound);
}

#[tokio::test]
async fn a_second_model_gets_the_name_when_the_first_has_no_worker_and_never_gets_its_requests() {
    let channel = start();
    let (old, new) = (metadata("m", "old"), metadata("m", "new"));
    let mut first = Worker::attach(&channel, "a", &old).await;
    let mut second = Worker::attach(&channel, "b", &new).await;
    let state = state_when(&channel, |state| state.reason.contains("differs in its chat template")).await;
    assert!(state.health() == Health::Degraded && state.reason.starts_with("b: ") && state.remedy.contains("--model"));
    let mut streams = [generate(&channel, request(1)).await.1, generate(&channel, request(1)).await.1];
    assert_ne!(first.admit().await, first.admit().await);

    first.drain().await;
    let _later = generate(&channel, request(7)).await;
    assert_eq!(second.admit().await.request, Some(request(7)));
    drop(first);
    assert!(refusal(streams[0].message().await.unwrap().unwrap()).contains("replaced"));
    let state = state_when(&channel, |state| state.health() == Health::Ok).await;
    assert_eq!((state.workers.len(), state.metadata_digest), (1, new.chunks().remove(0).digest));
    assert!(refusal(call(&channel, asking_for(&old, request(1))).await.0).contains("replaced"));
}

#[tokio::test]
async fn requests_wait_on_a_new_scheduler_for_a_worker_with_their_metadata() {
    let channel = start();
    let wanted = metadata("m", "");
    let (queued, _stream) = call(&channel, asking_for(&wanted, request(1))).await;
    assert_eq!(queued.finish, None);
    let unnamed = proto::GenerateRequest { request: Some(request(2)), resumed: true, ..Default::default() };
    let _other_stream = call(&channel, unnamed).await;
    assert_eq!(Worker::attach(&channel, "a", &metadata("other", "")).await.admit().await.request, Some(request(2)));
    assert_eq!(Worker::attach(&channel, "b", &wanted).await.admit().await.request, Some(request(1)));
}

#[tokio::test]
async fn a_request_goes_where_its_prefix_is_and_hears_once_how_much_was_cached() {
    let channel = start();
    let mut cold = Worker::attach(&channel, "a", &metadata("m", "")).await;
    let mut warm = Worker::attach(&channel, "b", &metadata("m", "")).await;
    let prompt = Vec::from_iter(0..200);
    let cache = Some(proto::CacheUse { cached_pages: 2, ..Default::default() });
    let prefixes_added = proto::prefix_hashes(&proto::ExtraKeys::of_scope(b"mine"), &prompt[..128], 64).collect();
    warm.send(Kind::Report(proto::Report { free_pages: CONTEXT, prefixes_added, cache, ..Default::default() }));
    state_when(&channel, |state| state.workers.iter().any(|w| w.status.as_ref().unwrap().cache == cache)).await;

    let scoped = |scope: &[u8]| proto::Request { prompt: prompt.clone(), cache_scope: scope.into(), ..request(9) };
    let (_, other) = generate(&channel, scoped(b"other")).await;
    let admit = cold.admit().await;
    drop(other);
    assert_eq!(cold.change().await, change::Kind::Cancel(proto::Cancel { request_id: admit.request_id }));

    let (_, mut events) = generate(&channel, scoped(b"mine")).await;
    for (index, heard) in [(0, Some(128)), (1, None)] {
        let (admit, finish) = (warm.admit().await, Some(Finish::new(FinishReason::Preempted, "")));
        let tokens = vec![token(index)];
        warm.report(&admit, proto::Update { tokens, finish, cached_tokens: Some(128), ..Default::default() });
        assert_eq!(events.message().await.unwrap().unwrap().cached_tokens, heard);
    }
}

#[tokio::test]
async fn a_new_scheduler_orders_models_by_how_long_their_workers_have_served() {
    let channel = start();
    let mut workers = Vec::new();
    for (name, hours) in [("a", 0), ("b", 1), ("c", 2)] {
        let mut headers = MetadataMap::new();
        proto::write_served_for(std::time::Duration::from_secs(hours * 3600), &mut headers);
        let status = Worker::status(name, None);
        workers.push(Worker::dial(&channel, &metadata(name, ""), status, headers).await);
    }
    let state = state_when(&channel, |state| state.models.len() == 3).await;
    assert_eq!(Vec::from_iter(state.model_order.unwrap().models.into_iter().map(|model| model.name)), ["c", "b", "a"]);
}
