//! The gateway against a scheduler that does what no healthy one can be made to.

mod harness;

use std::time::Duration;

use serde_json::json;
use spillway_proto::{Alternative, Event, FinishReason, Health, ModelMetadata, Sampling, SamplingDefaults};

use self::harness::{CONTEXT, END, TestGateway, metadata, soon, tokens};
use crate::config::Config;

#[tokio::test]
async fn readiness_follows_the_cluster() {
    let gateway = TestGateway::empty(Config::default()).await;
    let expect = async |status: &str, code: u16| {
        gateway.await_status(status).await;
        assert_eq!((gateway.get("/livez").await.status, gateway.get("/readyz").await.status), (200, code), "{status}");
        assert_eq!(gateway.get("/health").await.status, code);
    };
    let refusal = async || {
        let answer = gateway.send("POST", "/v1/completions", json!({"prompt": "a"})).await.answer().await;
        assert_eq!(answer.status, 503);
        answer.json()["error"]["message"].as_str().unwrap().to_owned()
    };
    expect("loading", 503).await;
    assert_eq!(refusal().await, "the scheduler is starting");
    gateway.publish(Health::Unavailable, metadata());
    gateway.state.send_modify(|state| state.as_mut().unwrap().0.models.clear());
    expect("unavailable", 503).await;
    assert_eq!(refusal().await, "no kernel; remedy: enable one");
    gateway.publish(Health::Degraded, metadata());
    expect("degraded", 200).await;
    gateway.state.send_replace(None);
    expect("unavailable", 503).await;

    // Larger than one gRPC message.
    let tokenizer_json = [metadata().tokenizer_json, vec![b' '; 5 << 20]].concat();
    gateway.publish(Health::Ok, ModelMetadata { tokenizer_json, name: "big".into(), ..metadata() });
    expect("ok", 200).await;
    let model = gateway.get("/v1/models").await.json()["data"][0].take();
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!("big"), &json!(CONTEXT)));

    gateway.publish(Health::Ok, ModelMetadata { tokenizer_json: b"{".into(), ..metadata() });
    expect("unavailable", 503).await;
    assert!(refusal().await.contains("tokenizer.json"));
}

#[tokio::test]
async fn a_request_to_a_new_gateway_waits_for_the_scheduler() {
    let gateway = TestGateway::empty(Config::default()).await;
    let reply = gateway.send("POST", "/v1/completions", json!({"model": "x", "prompt": "a"})).await;
    assert_eq!(gateway.get("/readyz").await.status, 503);
    gateway.publish(Health::Ok, metadata());
    // Only a gateway that has heard of the models knows that this is none of them.
    assert_eq!(reply.answer().await.status, 404);
}

#[tokio::test]
async fn defaults_come_from_the_model_and_the_flags() {
    let mut gateway = TestGateway::serving(Config { max_output_tokens: Some(10), ..Config::default() }).await;
    let messages = json!([{"role": "user", "content": "a"}]);
    let (_, call) =
        gateway.complete(json!({"messages": messages, "seed": 3, "chat_template_kwargs": {"tail": "b"}})).await;
    assert_eq!(call.request.prompt, [97, END, 98]);
    assert_eq!(call.request.sampling, Some(Sampling { temperature: 0.5, top_k: 20, top_p: 1.0, seed: 3, min_p: 0.0 }));
    assert_eq!((call.request.max_tokens, call.request.stop_token_ids), (10, vec![END]));

    let body = json!({"prompt": [1, 2], "max_tokens": 1000, "top_k": -1, "ignore_eos": true});
    let (first, second) = (gateway.complete(body.clone()).await.1.request, gateway.complete(body).await.1.request);
    assert_eq!((first.max_tokens, first.stop_token_ids, first.sampling.unwrap().top_k), (CONTEXT - 2, vec![], 0));
    assert_ne!(first.sampling.unwrap().seed, second.sampling.unwrap().seed);
}

#[tokio::test]
async fn greedy_defaults_keep_the_models_banned_tokens_and_stop_strings() {
    let mut gateway = TestGateway::empty(Config { greedy_by_default: true, ..Config::default() }).await;
    let defaults = SamplingDefaults {
        temperature: Some(0.5),
        repetition_penalty: Some(1.5),
        logit_bias: [(7, -5e5)].into(),
        stop_strings: vec!["cd".into()],
        ..Default::default()
    };
    gateway.publish(Health::Ok, ModelMetadata { defaults: Some(defaults.clone()), ..metadata() });
    gateway.await_status("ok").await;
    let (client, call) = gateway.complete(json!({"prompt": "a"})).await;
    call.send(tokens(0, "abcdef"));
    let (sampling, penalties) = (call.request.sampling.unwrap(), call.request.penalties.unwrap());
    assert_eq!((sampling.temperature, penalties.repetition, penalties.bias), (0.0, 1.0, defaults.logit_bias));
    assert_eq!(client.answer().await.texts(), (vec!["ab".into()], "stop".into()));
}

#[tokio::test]
async fn a_misspelt_field_is_refused_on_every_route() {
    let gateway = TestGateway::serving(Config::default()).await;
    for path in ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/tokenize"] {
        let answer = gateway.send("POST", path, json!({"temprature": 0})).await.answer().await;
        assert_eq!((answer.status, &answer.json()["error"]["param"]), (400, &json!("temprature")), "{path}");
    }
}

#[tokio::test]
async fn a_prompt_far_beyond_the_context_is_refused_by_an_estimate() {
    let gateway = TestGateway::serving(Config::default()).await;
    let text = "ab ".repeat(100_000);
    let chat = json!({"messages": [{"role": "user", "content": text}]});
    for (path, body) in [("/v1/completions", json!({"prompt": text})), ("/v1/chat/completions", chat)] {
        let answer = gateway.send("POST", path, body).await.answer().await;
        assert!(answer.status == 400 && answer.body.contains("has about 3000"), "{}", answer.body);
    }
}

#[tokio::test]
async fn held_text_is_flushed_and_streams_equal_whole_replies() {
    let mut gateway = TestGateway::serving(Config::default()).await;
    for stream in [true, false] {
        let (client, call) = gateway.complete(json!({"prompt": "a", "stop": "xyz", "stream": stream})).await;
        call.send(tokens(0, b"\xe4\xbd\xa0xy!xy\xf0\x9f"));
        call.end(FinishReason::Length);
        let pieces = ["你", "xy!", "xy\u{fffd}"].map(String::from);
        let expected = if stream { pieces.to_vec() } else { vec![pieces.concat()] };
        assert_eq!(client.answer().await.texts(), (expected, "length".into()));
    }
}

#[tokio::test]
async fn a_stop_string_ends_the_reply_and_cancels_the_rest() {
    let mut gateway = TestGateway::serving(Config::default()).await;
    let (client, call) = gateway.complete(json!({"prompt": "a", "stop": ["cd"]})).await;
    call.send(tokens(0, "abcdef"));
    let answer = client.answer().await;
    assert_eq!(answer.texts(), (vec!["ab".into()], "stop".into()));
    let usage = answer.json()["usage"].take();
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"], &usage["total_tokens"]], [1, 4, 5]);
    soon(call.events.closed()).await;
}

#[tokio::test]
async fn hanging_up_cancels_at_any_point() {
    let mut gateway = TestGateway::serving(Config::default()).await;
    for (stream, generated) in [(true, ""), (true, "ab"), (false, ""), (false, "ab")] {
        let (client, call) = gateway.complete(json!({"prompt": "a", "stream": stream})).await;
        call.send(tokens(0, generated));
        gateway.get("/livez").await;
        drop(client);
        soon(call.events.closed()).await;
    }
}

#[tokio::test]
async fn no_token_is_lost_or_repeated_across_schedulers() {
    let mut gateway = TestGateway::serving(Config::default()).await;
    let (client, first) = gateway.complete(json!({"prompt": "a", "stream": true, "max_tokens": 6})).await;
    first.send(Event { attempt: 2, ..tokens(0, "ab") });
    first.send(Event { attempt: 1, ..tokens(2, "X") });
    first.send(Event { attempt: 2, epoch: 9, ..tokens(2, "Y") });
    first.send(Event { attempt: 3, ..tokens(1, "Zc") });
    drop(first.events);

    let second = gateway.call().await;
    assert!(second.resumed && !first.resumed);
    assert_eq!(second.request, spillway_proto::Request { generated: vec![97, 98, 99], ..first.request });
    second.send(Event { epoch: 1, ..tokens(3, "d") });
    second.send(Event { epoch: 1, ..tokens(5, "gap") });

    // The last scheduler is lost between the last token and the finish reason.
    gateway.call().await.send(Event { epoch: 2, ..tokens(4, "ef") });
    let (texts, finish) = client.answer().await.texts();
    assert_eq!((&*texts.concat(), &*finish), ("abcdef", "length"));
}

#[tokio::test]
async fn prompt_scores_resume_where_they_stopped() {
    let mut gateway = TestGateway::serving(Config::default()).await;
    let score = |first, bytes| Event { prompt_scores: tokens(first, bytes).tokens, ..Event::default() };
    let (client, call) = gateway.complete(json!({"prompt": "é!", "echo": true, "logprobs": 1})).await;
    assert_eq!(call.request.score_prompt_from, Some(1));
    call.send(score(1, b"\xa9"));
    drop(call);
    let call = gateway.call().await;
    assert_eq!(call.request.score_prompt_from, Some(2));
    call.send(score(2, b"!"));
    let mut last = tokens(0, "?");
    (last.tokens[0].id, last.tokens[0].top) = (END, vec![Alternative { id: 97, logprob: f32::NEG_INFINITY }]);
    call.send(last);
    call.end(FinishReason::Stop);
    let answer = client.answer().await;
    assert_eq!(answer.texts(), (vec!["é!".into()], "stop".into()));
    let expected = json!({
        "tokens": [r"bytes:\xc3", r"bytes:\xa9", "!", "<end>"],
        "token_logprobs": [null, -1.0, -2.0, 0.0],
        "top_logprobs": [null, {r"bytes:\xa9": -1.0}, {"!": -2.0}, {"a": -9999.0, "<end>": 0.0}],
        "text_offset": [0, 0, 1, 2],
    });
    assert_eq!(answer.json()["choices"][0]["logprobs"], expected);
}

#[tokio::test]
async fn a_scheduler_that_stays_away_ends_the_stream_with_an_error() {
    let mut gateway =
        TestGateway::serving(Config { resubmit_deadline: Duration::from_secs(1), ..Config::default() }).await;
    let (client, call) = gateway.complete(json!({"prompt": "a", "stream": true})).await;
    call.send(tokens(0, "a"));
    gateway.state.send_replace(None);
    drop(call);
    let chunks = client.answer().await.chunks();
    assert_eq!(chunks.len(), 2);
    assert_eq!((&chunks[0]["choices"][0]["text"], &chunks[1]["error"]["code"]), (&json!("a"), &json!("unavailable")));
}

#[tokio::test]
async fn a_request_does_not_resume_on_another_model() {
    let mut gateway = TestGateway::serving(Config::default()).await;
    let (client, call) = gateway.complete(json!({"prompt": "a"})).await;
    call.send(tokens(0, "a"));
    gateway.publish(Health::Degraded, ModelMetadata { name: "other".into(), ..metadata() });
    gateway.await_status("degraded").await;
    drop(call);
    let again = gateway.call().await;
    assert_eq!(again.metadata_digest, metadata().chunks()[0].digest);
    again.end(FinishReason::Unavailable);
    assert_eq!(client.answer().await.status, 503);
}

#[tokio::test]
async fn a_refusal_is_an_http_status_even_for_a_stream() {
    use FinishReason::*;
    let mut gateway = TestGateway::serving(Config::default()).await;
    for (reason, status) in [(QueueFull, 429), (Unavailable, 503), (TooLong, 400), (Invalid, 400), (Failed, 500)] {
        let (client, call) = gateway.complete(json!({"prompt": "a", "stream": true})).await;
        call.end(reason);
        let answer = client.answer().await;
        assert_eq!((answer.status, answer.head.contains("retry-after: 1")), (status, reason == QueueFull));
        assert!(answer.json()["error"]["message"].is_string());
    }
}

#[tokio::test]
async fn a_model_with_no_usable_template_still_completes() {
    for chat_template in [None, Some("{% if".into())] {
        let mut gateway = TestGateway::empty(Config::default()).await;
        gateway.publish(Health::Ok, ModelMetadata { chat_template, ..metadata() });
        gateway.await_status("ok").await;
        let chat = json!({"messages": [{"role": "user", "content": "a"}]});
        let answer = gateway.send("POST", "/v1/chat/completions", chat).await.answer().await;
        assert!(answer.status == 400 && answer.body.contains("chat template"), "{}", answer.body);
        assert_eq!(gateway.complete(json!({"prompt": "a"})).await.1.request.prompt, [97]);
    }
}
