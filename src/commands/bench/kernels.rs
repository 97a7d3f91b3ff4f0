//! `--by-kernel`: loads the model in this process and says where each case's steps spend their time.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use spillway_worker::{MeanStep, Profiler};

use super::text::table;
use crate::{
    args,
    common::{model, report::say},
};

pub async fn run(args: args::Bench) -> Result<()> {
    let &[device] = args.device.as_slice() else { bail!("--by-kernel measures one --device at a time") };
    let config = model::worker_config(model::find(&args.model, Vec::new()).await?, device, args.engine);
    let mut profiler = Profiler::load(&config)?;
    let (name, device) = (&config.served_model_name, profiler.device());
    let mut cases = Vec::new();
    for case in args::choose_cases(&args.cases, profiler.context(), profiler.max_running())? {
        let mut run = || {
            let steps = profiler.run(case.prompts(profiler.vocabulary()), case.output);
            steps.with_context(|| format!("case {case}"))
        };
        // The first run warms up.
        let [prefill, decode] = run().and_then(|_| run())?;
        cases.push(json!({"case": case.to_string(), "prefill": to_json(&prefill), "decode": to_json(&decode)}));
        for (phase, step) in [("prefill", prefill), ("decode", decode)] {
            if let Some(step) = step.filter(|_| !args.json) {
                let MeanStep { steps, tokens, .. } = step;
                let title = format!("{case} on {device}, mean {phase} step (of {steps}): {tokens:.1} tokens");
                say(&format!("{title} in {:.3} ms\n{}\n", microseconds(&step) / 1e3, to_table(&step)));
            }
        }
    }
    if args.json {
        say(&format!("{:#}", json!({"model": name, "device": device, "cases": cases})));
    }
    Ok(())
}

fn microseconds(step: &MeanStep) -> f64 {
    step.kernels.iter().map(|kernel| kernel.microseconds).sum()
}

fn to_json(step: &Option<MeanStep>) -> Option<Value> {
    let step = step.as_ref()?;
    let total = microseconds(step);
    let kernels = step.kernels.iter().map(|kernel| {
        let (time, share) = (kernel.microseconds, kernel.microseconds / total);
        json!({"name": kernel.name, "launches": kernel.launches, "microseconds": time, "share": share})
    });
    Some(
        json!({"steps": step.steps, "tokens": step.tokens, "microseconds": total, "kernels": Value::from_iter(kernels)}),
    )
}

fn to_table(step: &MeanStep) -> String {
    let total = microseconds(step);
    let rows = step.kernels.iter().map(|kernel| {
        let (launches, time) = (kernel.launches, kernel.microseconds);
        let [launches, each, time, share] =
            [launches, time / launches, time, 100.0 * time / total].map(|x| format!("{x:.1}"));
        [kernel.name.clone(), launches, each, time, share + "%"]
    });
    table(["kernel", "launches", "µs each", "µs", "share"], rows)
}
