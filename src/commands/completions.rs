//! `spillway completions`: a script that has a shell complete commands and flags.

use clap::CommandFactory;

use crate::args::{Cli, Completions};

pub fn run(args: Completions) -> anyhow::Result<()> {
    // The generator offers hidden flags too, and panics if its reader goes away.
    let mut command = Cli::command().mut_subcommands(|role| {
        let shown = role.get_arguments().filter(|flag| !flag.is_hide_set()).cloned();
        let about = role.get_about().cloned().unwrap_or_default();
        clap::Command::new(role.get_name().to_owned()).about(about).args(shown)
    });
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "spillway", &mut script);
    crate::common::report::say(String::from_utf8(script)?.trim_end());
    Ok(())
}
