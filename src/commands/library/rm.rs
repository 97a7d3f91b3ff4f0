//! `spillway rm`: deletes a model from the hub cache.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use serde_json::json;
use spillway_hub::Removal;
use spillway_worker::size;

use crate::{
    args,
    common::report::{printable, say},
};

pub fn run(args: args::Rm) -> Result<()> {
    let removal = Removal::plan(&args.name)?;
    let paths = Vec::from_iter(removal.paths.iter().map(|path| path.to_string_lossy()));
    let models = if removal.models.is_empty() { args.name.clone() } else { removal.models.join(", ") };
    let listed: String = paths.iter().map(|path| format!("\n  {}", printable(path))).collect();
    let plan = format!("Deleting {} frees {}, in:{listed}", printable(&models), size(removal.bytes));
    if !args.yes && !args.dry_run && io::stdin().is_terminal() {
        eprint!("{plan}\nDelete? [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was deleted");
    } else if !args.json {
        say(&plan);
    }
    if !args.dry_run {
        removal.carry_out()?;
    }
    let report = json!({"models": removal.models, "paths": paths, "bytes": removal.bytes, "deleted": !args.dry_run});
    say(&match (args.json, args.dry_run) {
        (true, _) => format!("{report:#}"),
        (false, true) => "Nothing was deleted, as this is a dry run.".into(),
        (false, false) => "Deleted.".into(),
    });
    Ok(())
}
