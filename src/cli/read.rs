//! Reads the arguments and the environment, and passes what they say on to child processes.

use std::{env, ffi::OsString};

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, builder::BoolishValueParser, error::ErrorKind,
    parser::ValueSource,
};

use super::{Cli, Command, EngineFlags, SplitFlags, StageFlags, TENSOR_PARALLEL, freetoken};

/// A command's flags, as the environment variables that say the same.
pub type Environment = Vec<(String, OsString)>;

impl Cli {
    /// Parses the process's arguments, or says in one line what is wrong with them. Exits after `--help`.
    pub fn read() -> Result<(Self, Environment), String> {
        let command = command();
        let (arguments, notices) = arguments(&command)?;
        let parse = |matches: ArgMatches| {
            check_remote(&matches)?;
            let cli = Self::from_arg_matches(&matches)?;
            check_stages(&cli.command).map_err(|mistake| clap::Error::raw(ErrorKind::ArgumentConflict, mistake))?;
            Ok((Self { notices, ..cli }, environment(&command, &matches)))
        };
        command.clone().try_get_matches_from(arguments).and_then(parse).map_err(|error| {
            if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
                error.exit();
            }
            let text = error.to_string();
            if error.kind() == ErrorKind::UnknownArgument && text.contains("'--tensor-parallel-size") {
                return format!("there is no --tensor-parallel-size, as {TENSOR_PARALLEL}");
            }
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

/// The process's arguments with FreeToken's flags translated, and the notices about them.
fn arguments(command: &clap::Command) -> Result<(Vec<OsString>, Vec<String>), String> {
    // llama.cpp's short flag has two letters, which clap would take for two flags.
    let spelled = |word: OsString| if word == "-ot" { "--override-tensor".into() } else { word };
    let mut arguments: Vec<_> = env::args_os().map(spelled).collect();
    match arguments.iter().skip(1).position(|word| command.find_subcommand(word).is_some()) {
        Some(place) if arguments[place + 1] == "serve" => {
            let mut translation = freetoken::translate(arguments.split_off(place + 2))?;
            translation.keep_key(|name| env::var_os(name));
            Ok(([arguments, translation.arguments].concat(), translation.notices))
        }
        _ => Ok((arguments, Vec::new())),
    }
}

/// Refuses flags that a running server would ignore. Their variables are let be, as they may be set for that server.
fn check_remote(matches: &ArgMatches) -> Result<(), clap::Error> {
    let (name, matches, own, when): (_, _, &[_], _) = match matches.subcommand() {
        Some((name @ "bench", bench)) if bench.contains_id("url") => {
            (name, bench, &["by_kernel", "model", "served_model_name", "device"], "it cannot go with --url")
        }
        Some((name @ "chat", chat)) if chat.contains_id("url") => (name, chat, &["device"], "it cannot go with --url"),
        Some((name @ "chat", chat)) if !chat.contains_id("model") => (name, chat, &["device"], "it needs --model"),
        _ => return Ok(()),
    };
    let engine = SplitFlags::augment_args(EngineFlags::augment_args(clap::Command::new("engine")));
    let mut flags = own.iter().copied().chain(engine.get_arguments().map(|flag| flag.get_id().as_str()));
    match flags.find(|flag| matches.value_source(flag) == Some(ValueSource::CommandLine)) {
        Some(flag) => {
            let message = format!("--{} is for a model that {name} loads itself, so {when}", flag.replace('_', "-"));
            Err(clap::Error::raw(ErrorKind::ArgumentConflict, message))
        }
        None => Ok(()),
    }
}

/// Refuses workers that do not add up to whole groups.
fn check_stages(command: &Command) -> Result<(), String> {
    let (split, devices) = match command {
        Command::Worker(it) => {
            return it.split.places(it.device.len(), &it.stage, it.worker_id.as_deref(), "").map(drop);
        }
        Command::Inspect(it) => return it.check_stages(),
        Command::Serve(it) => (&it.split, &it.device),
        Command::Bench(it) if it.url.is_none() => (&it.split, &it.device),
        Command::Chat(it) if it.url.is_none() && it.model.is_some() => (&it.split, &it.device),
        _ => return Ok(()),
    };
    split.places(devices.len(), &StageFlags::default(), None, "").map(drop)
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
