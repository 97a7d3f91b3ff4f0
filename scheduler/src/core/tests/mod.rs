//! One scripted case for each rule of the core.

mod faults;
mod order;
mod pages;
mod routing;

use super::*;

const CAPACITY: Capacity =
    Capacity { pages: 10, page_tokens: 4, max_running: 2, max_prefill_tokens: 64, max_model_len: 40 };
const SMALL: Serving = Serving { model: 0, capacity: CAPACITY, degraded: false, draining: false };
const LARGE: Serving =
    Serving { capacity: Capacity { pages: 4000, max_running: 4, max_model_len: 4000, ..CAPACITY }, ..SMALL };

type Commands = Vec<Command<()>>;

fn core(config: Config, workers: &[Serving]) -> Core {
    let mut core = Core::new(&config);
    for (id, &serving) in (0..).zip(workers) {
        set(&mut core, id, Condition::Serving(serving));
    }
    core
}

fn set(core: &mut Core, worker: WorkerId, condition: Condition) -> Commands {
    core.handle(Event::Worker(worker, condition))
}

fn request(id: RequestId, prompt: u64, max_tokens: u64) -> Submission {
    Submission { id, lengths: Lengths { prompt, generated: 0, max_tokens }, ..Submission::default() }
}

fn send(core: &mut Core, submission: Submission) -> Commands {
    core.handle(Event::Submit(submission))
}

fn submit(core: &mut Core, id: RequestId, prompt: u64) -> Commands {
    send(core, request(id, prompt, 4))
}

/// Worker 0 confirms every change.
fn free(core: &mut Core, free_pages: u64, updates: Vec<Update<()>>) -> Commands {
    core.handle(Event::Report(Report { last_change: u64::MAX, free_pages, updates, ..Report::default() }))
}

fn update(id: RequestId, attempt: u32, generated: &[u32], outcome: Outcome) -> Vec<Update<()>> {
    vec![Update { id, attempt, generated: generated.to_vec(), outcome, content: () }]
}

fn report(core: &mut Core, id: RequestId, attempt: u32, generated: &[u32], outcome: Outcome) -> Commands {
    free(core, 1000, update(id, attempt, generated, outcome))
}

fn tick(core: &mut Core, seconds: u64) -> Commands {
    core.handle(Event::Tick(Duration::from_secs(seconds)))
}

fn changes(commands: &[Command<()>]) -> Vec<(WorkerId, Change)> {
    let change = |command: &Command<()>| match *command {
        Command::Change { worker, change, .. } => Some((worker, change)),
        _ => None,
    };
    commands.iter().filter_map(change).collect()
}

/// Each admission, as (request, worker).
fn admitted(commands: &[Command<()>]) -> Vec<(RequestId, WorkerId)> {
    let admission = |(worker, change)| if let Change::Admit { id, .. } = change { Some((id, worker)) } else { None };
    changes(commands).into_iter().filter_map(admission).collect()
}
