//! Reads the arguments and the environment, and passes what they say on to child processes.

use std::ffi::OsString;

use clap::{
    ArgMatches, CommandFactory, FromArgMatches, builder::BoolishValueParser, error::ErrorKind, parser::ValueSource,
};

use super::Cli;

/// A command's flags, as the environment variables that say the same.
pub type Environment = Vec<(String, OsString)>;

impl Cli {
    /// Parses the process's arguments, or says in one line what is wrong with them. Exits after `--help`.
    pub fn read() -> Result<(Self, Environment), String> {
        let command = command();
        let parse = |matches: ArgMatches| {
            check_bench(&command, &matches)?;
            Ok((Self::from_arg_matches(&matches)?, environment(&command, &matches)))
        };
        command.clone().try_get_matches().and_then(parse).map_err(|error| {
            if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
                error.exit();
            }
            let text = error.to_string();
            let paragraphs = text.trim_start_matches("error: ").split("\n\n");
            let useful = paragraphs.filter(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
            useful.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>().join("; ")
        })
    }
}

/// Has each flag read `SPILLWAY_<FLAG>` too.
fn command() -> clap::Command {
    let with_variable = |arg: clap::Arg| {
        let variable = format!("SPILLWAY_{}", arg.get_id().as_str().to_uppercase());
        match arg.get_action().takes_values() {
            true => arg.env(variable).hide_env_values(true).allow_negative_numbers(true),
            false if arg.is_hide_set() => arg,
            false => arg.env(variable).hide_env_values(true).value_parser(BoolishValueParser::new()),
        }
    };
    // With `args_override_self`, a flag appended to a stock command line replaces the one already there.
    Cli::command().args_override_self(true).mut_args(with_variable).mut_subcommands(|role| role.mut_args(with_variable))
}

/// Refuses flags that `bench --url` would ignore. Their variables are let be, as they may be set for the server.
fn check_bench(command: &clap::Command, matches: &ArgMatches) -> Result<(), clap::Error> {
    const WITH_URL: [&str; 6] = ["url", "api-key", "rounds", "json", "log-level", "log-format"];
    let Some(matches) = matches.subcommand_matches("bench").filter(|bench| bench.contains_id("url")) else {
        return Ok(());
    };
    let flags = command.find_subcommand("bench").into_iter().flat_map(clap::Command::get_arguments);
    let typed = flags.filter(|flag| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine));
    match typed.filter_map(clap::Arg::get_long).find(|flag| !WITH_URL.contains(flag)) {
        Some(flag) => {
            let message = format!("--{flag} is for a model that bench loads itself, so it cannot go with --url");
            Err(clap::Error::raw(ErrorKind::ArgumentConflict, message))
        }
        None => Ok(()),
    }
}

fn environment(command: &clap::Command, matches: &ArgMatches) -> Environment {
    let Some((name, matches)) = matches.subcommand() else { return Vec::new() };
    let flags =
        command.get_arguments().chain(command.find_subcommand(name).into_iter().flat_map(|c| c.get_arguments()));
    let variable = |flag: &clap::Arg| {
        let values: Vec<_> = matches.get_raw(flag.get_id().as_str())?.collect();
        Some((flag.get_env()?.to_str()?.to_owned(), values.join(",".as_ref())))
    };
    flags.filter_map(variable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_flag() {
        command().debug_assert();
        let manual = include_str!("../../docs/cli.md");
        for role in command().get_subcommands() {
            for flag in role.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(clap::Arg::get_long) {
                assert!(manual.contains(&format!("`--{flag}")), "docs/cli.md lacks --{flag}");
            }
        }
    }
}
