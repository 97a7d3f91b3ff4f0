//! Times opening a checkpoint: `cargo run --release -p spillway-models --example open -- MODEL`.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use spillway_models::Model;

fn main() -> ExitCode {
    open().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn open() -> Result<(), Box<dyn Error>> {
    let path = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: open MODEL")?);
    let start = Instant::now();
    let checkpoint = spillway_models::open(&path)?;
    let opened = start.elapsed();
    let model = Model::from_checkpoint(&checkpoint)?;
    let metadata = checkpoint.model_metadata()?;
    let program = model.program(0..model.layers(), metadata.vocabulary)?;
    eprintln!("headers in {opened:.2?}, metadata and program in {:.2?}", start.elapsed() - opened);
    println!("{}: {} layers, {} experts", model.architecture(), model.layers(), program.expert_count());
    println!("context {}, {} tokens, stop ids {:?}", model.max_context(), metadata.vocabulary, metadata.stop_ids);
    println!("temperature {:?}, top-k {:?}, top-p {:?}", metadata.temperature, metadata.top_k, metadata.top_p);
    println!(
        "buffers {:?}\nspecial tokens {:?}\ntemplate {:?}",
        program.buffers, metadata.special_tokens, metadata.chat_template
    );
    Ok(())
}
