//! Groups of workers that split a model by layers.

use super::*;

async fn stage(channel: &Channel, id: &str, index: u32, count: u32) -> Worker {
    let stage = proto::Stage { group: "g".into(), index, count, address: format!("{id}:1"), ..Default::default() };
    Worker::register(channel, id, &proto::ModelMetadata::default(), Some(stage)).await
}

impl Worker {
    async fn peers(&mut self) -> String {
        let change::Kind::Peers(peers) = self.change().await else { panic!("not its peers") };
        peers.stages.iter().map(|stage| stage.address.as_str()).collect::<Vec<_>>().join(" ")
    }

    async fn order(&mut self) -> change::Kind {
        loop {
            match self.change().await {
                change::Kind::Peers(_) | change::Kind::Budget(_) => {}
                order => return order,
            }
        }
    }

    async fn admitted(&mut self) -> proto::Admit {
        let change::Kind::Admit(admit) = self.order().await else { panic!("not an admission") };
        admit
    }
}

async fn whole_group(channel: &Channel) -> [Worker; 2] {
    let group = [stage(channel, "a", 0, 2).await, stage(channel, "b", 1, 2).await];
    state_when(channel, |state| state.health() == Health::Ok).await;
    group
}

#[tokio::test]
async fn an_incomplete_group_names_what_it_lacks_and_its_stages_meet() {
    let channel = start();
    let mut last = stage(&channel, "c", 2, 3).await;
    assert_eq!(last.peers().await, "c:1");
    let mut first = stage(&channel, "a", 0, 3).await;
    assert_eq!([first.peers().await, last.peers().await], ["a:1 c:1"; 2]);
    let state = state_when(&channel, |state| !state.models.is_empty()).await;
    assert_eq!((state.health(), &*state.reason), (Health::Loading, "stage 2 of 3 of g is missing"));
    assert_eq!(state.groups[0].workers, ["a", "", "c"]);
    assert!(state.remedy.contains("--group g --pipeline-stage 2"));

    let _middle = stage(&channel, "b", 1, 3).await;
    assert_eq!(last.peers().await, "a:1 b:1 c:1");
    let state = state_when(&channel, |state| state.health() == Health::Ok).await;
    assert_eq!((state.groups[0].health(), state.max_model_len), (Health::Ok, CONTEXT));
}

#[tokio::test]
async fn a_lost_stage_has_its_groups_requests_resume_when_another_takes_its_place() {
    let channel = start();
    let [mut first, last] = whole_group(&channel).await;
    let (_, mut events) = generate(&channel, request(9)).await;
    let admit = first.admitted().await;
    first.report(&admit, proto::Update { tokens: vec![token(0)], ..Default::default() });
    events.message().await.unwrap();

    drop(last);
    assert_eq!(first.order().await, change::Kind::Cancel(proto::Cancel { request_id: admit.request_id }));
    let state = state_when(&channel, |state| state.health() == Health::Unavailable).await;
    assert!(state.reason.starts_with("stage 2 of 2 of g (b) is missing: the worker was lost"), "{}", state.reason);

    let _other = stage(&channel, "c", 1, 2).await;
    assert_eq!(first.admitted().await.request.unwrap().generated, [100]);
    assert_eq!(state_when(&channel, |state| state.health() == Health::Ok).await.workers.len(), 2);
}

#[tokio::test]
async fn a_lost_stage_is_remembered_for_as_long_as_its_group_lacks_it() {
    for lost in [0, 1] {
        let config = spillway_scheduler::Config { worker_wait: std::time::Duration::ZERO, ..Default::default() };
        let channel = start_with(config, std::future::pending());
        let mut group = Vec::from(whole_group(&channel).await);
        let invalid = stage(&channel, "x", 2, 3).await;
        state_when(&channel, |state| state.workers.len() == 3).await;

        drop(group.remove(lost));
        state_when(&channel, |state| state.groups[0].workers[lost].is_empty()).await;
        drop(invalid);
        let is_invalid = |worker: &proto::WorkerState| worker.status.as_ref().unwrap().id == "x";
        let state = state_when(&channel, |state| !state.workers.iter().any(is_invalid)).await;
        assert_eq!((state.health(), state.workers.len()), (Health::Unavailable, 2), "{}", state.reason);
        assert!(state.reason.contains(&format!("({}) is missing: the worker was lost", ["a", "b"][lost])));

        drop(group);
        let state = state_when(&channel, |state| state.workers.is_empty() && state.groups.is_empty()).await;
        assert_eq!((state.health(), &*state.reason), (Health::Unavailable, "no worker is left"));
    }
}

#[tokio::test]
async fn a_later_stage_drains_with_its_group_and_one_that_cannot_serve_is_named_in_refusals() {
    let channel = start();
    let [mut first, mut last] = whole_group(&channel).await;
    let (_, mut running) = generate(&channel, request(1)).await;
    let admit = first.admitted().await;
    last.send(Kind::Status(proto::WorkerStatus { draining: true, ..last.status.clone() }));
    state_when(&channel, |state| state.reason == "stage 2 of 2 of g (b) is draining").await;
    let (_, mut waiting) = generate(&channel, request(1)).await;
    let finish = Some(Finish::new(FinishReason::Length, ""));
    first.report(&admit, proto::Update { tokens: vec![token(0)], finish: finish.clone(), ..Default::default() });
    assert_eq!(running.message().await.unwrap().unwrap().finish, finish);
    assert!(matches!(last.order().await, change::Kind::Drain(_)));

    let (health, reason) = (Health::Unavailable.into(), "no kernel".into());
    last.send(Kind::Status(proto::WorkerStatus { health, reason, ..last.status.clone() }));
    let refusal = waiting.message().await.unwrap().unwrap();
    assert_eq!(
        (refusal.attempt, &*refusal.finish.unwrap().message),
        (0, "stage 2 of 2 of g (b) cannot serve: no kernel")
    );
}

#[tokio::test]
async fn workers_with_wrong_flags_do_not_break_a_group() {
    let channel = start();
    let [mut first, last] = whole_group(&channel).await;
    let refusal = stage(&channel, "x", 2, 2).await.down.message().await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
    let _strays = [stage(&channel, "c", 1, 2).await, stage(&channel, "d", 2, 3).await];
    let state = state_when(&channel, |state| state.workers.len() == 4).await;
    let reasons: Vec<_> = state.workers.iter().map(|worker| &*worker.status.as_ref().unwrap().reason).collect();
    assert_eq!(reasons, ["", "", "c claims stage 2 of g, which b has", "d takes g to have 3 stages, but it has 2"]);
    assert_eq!((state.health(), state.groups[0].health()), (Health::Degraded, Health::Ok));

    drop(last);
    state_when(&channel, |state| state.groups[0].workers == ["a", "c"]).await;
    let _events = generate(&channel, request(1)).await;
    first.admitted().await;
}

#[tokio::test]
async fn a_stage_that_returns_with_another_count_is_named_as_the_cause() {
    let channel = start();
    let [mut first, last] = whole_group(&channel).await;
    drop(last);
    let _invalid = stage(&channel, "b", 1, 3).await;
    let reason = "stage 2 of 2 of g is missing: b takes g to have 3 stages, but it has 2";
    let state = state_when(&channel, |state| state.reason == reason).await;
    assert_eq!((state.health(), state.groups[0].health()), (Health::Unavailable, Health::Unavailable));
    assert!(state.remedy.contains("--pipeline-parallel-size"));
    while !matches!(first.change().await, change::Kind::Peers(it) if it.group_error.as_ref().is_some_and(|it| it.reason == reason))
    {
    }
}

#[tokio::test]
async fn a_stage_hears_only_from_its_group_how_the_stages_differ() {
    let channel = start();
    let [mut first, last] = whole_group(&channel).await;
    let refuse = |reason: &str, differs| {
        let stage = last.status.stage.clone().map(|stage| proto::Stage { differs, ..stage });
        let (health, reason) = (Health::Unavailable.into(), reason.into());
        last.send(Kind::Status(proto::WorkerStatus { health, reason, stage, ..last.status.clone() }));
    };
    refuse("they differ", true);
    state_when(&channel, |state| state.reason.ends_with("they differ")).await;
    refuse("it has no memory", false);
    let group_error = loop {
        if let change::Kind::Peers(proto::Peers { group_error: Some(group_error), .. }) = first.change().await {
            break group_error;
        }
    };
    assert_eq!(group_error.reason, "stage 2 of 2 of g (b) cannot serve: it has no memory");
}
