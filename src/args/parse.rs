//! Reads the arguments and the environment, and passes what they say on to child processes.

use std::{env, ffi::OsString};

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, parser::ValueSource};

use super::{Cli, Command, EngineFlags, SplitFlags, StageFlags, foreign, model_settings, variables};

/// A command's flags, as the environment variables that say the same.
pub type Environment = Vec<(String, OsString)>;

impl Cli {
    /// Parses the process's arguments, or says in one line what is wrong with them. Exits after `--help`.
    pub fn read() -> Result<(Self, Environment), String> {
        let command = command();
        let (mut arguments, mut notices) = arguments(&command)?;
        let tables = model_settings::add_config_file(&command, &mut arguments)?;
        let explain = |error| explain(&error, &command, &arguments);
        let matches = command.clone().try_get_matches_from(&arguments).map_err(explain)?;
        let mut cli = Self::from_arg_matches(&matches).map_err(explain)?;
        // A shell runs `completions` as it starts.
        if !matches!(cli.command, Command::Completions(_)) {
            variables::check(&command)?;
        }
        let lists = parse_as_lists(&command, &arguments).map_err(explain)?;
        notices.extend(check_repeats(&command, &lists)?);
        if let (Command::Serve(serve), Some((_, given))) = (&mut cli.command, lists.subcommand()) {
            serve.offer.settings = model_settings::resolve(&command, given, &tables)?;
        }
        check_remote(&matches)?;
        check_stages(&cli.command)?;
        match &cli.command {
            Command::Serve(it) => it.api.access.check_key()?,
            // The command that started it has decided.
            Command::Gateway(it) if !it.child.supervised => it.api.access.check_key()?,
            _ => {}
        }
        Ok((Self { notices, ..cli }, environment(&command, &matches)))
    }
}

fn command() -> clap::Command {
    // With `args_override_self`, a flag appended to a stock command line replaces the one already there.
    mut_all_args(Cli::command().args_override_self(true), variables::attach)
}

fn mut_all_args(command: clap::Command, change: fn(clap::Arg) -> clap::Arg) -> clap::Command {
    command.mut_args(change).mut_subcommands(|subcommand| subcommand.mut_args(change))
}

/// Puts clap's error in one line. Exits if it is the help or the version, and that was asked for.
fn explain(error: &clap::Error, command: &clap::Command, arguments: &[OsString]) -> String {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return mistaken_for_help(command, arguments).unwrap_or_else(|| error.exit());
    }
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    if error.kind() == ErrorKind::UnknownArgument {
        // clap names only the first letter of a flag such as `-ngl`.
        let whole =
            arguments.iter().filter_map(|word| word.to_str()?.split('=').next()).find(|it| it.starts_with(&culprit));
        if let Some(advice) = whole.filter(|_| culprit.starts_with('-')).and_then(foreign::advice) {
            return advice;
        }
        // The name that is most alike may mean the opposite.
        let tip = error.get(ContextKind::SuggestedArg).map(ToString::to_string).unwrap_or_default();
        if tip.starts_with("--no-") && !culprit.starts_with("--no") {
            return format!("unexpected argument '{culprit}' found; --help lists the flags");
        }
    }
    // vLLM takes keys between spaces, and clap would repeat the second.
    let has_second_key = |words: &[OsString]| words[0] == "--api-key" && words[1..].iter().all(foreign::is_value);
    if error.kind() == ErrorKind::UnknownArgument && arguments.windows(3).any(has_second_key) {
        return "--api-key takes one value; put commas between several keys".into();
    }
    one_line(error)
}

pub(super) fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let useful = paragraphs.filter(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    useful.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>().join("; ")
}

/// clap reads `-hf` as `-h` and `-f`, and stops at the `-h`, as it does in `-h 0.0.0.0`. A script would see a success.
fn mistaken_for_help(command: &clap::Command, arguments: &[OsString]) -> Option<String> {
    let place = arguments.iter().position(|word| matches!(word.as_encoded_bytes(), [b'-', b'h' | b'V', ..]))?;
    let word = arguments[place].to_string_lossy();
    let is_value = |next: &OsString| foreign::is_value(next) && command.find_subcommand(next).is_none();
    match word.split('=').next().unwrap_or_default() {
        "-V" => None,
        "-h" if word == "-h" && !arguments.get(place + 1).is_some_and(is_value) => None,
        "-h" => Some("-h is --help, and takes no value; --host names the address to listen on".into()),
        flag if flag.starts_with("-hf") => {
            Some(format!("there is no {flag}; --model takes a Hugging Face id, such as OWNER/NAME:Q4_K_M"))
        }
        // It may be a secret that starts with a dash, so only its start is shown.
        flag => Some(format!("there is no {flag:.5}; a flag's name follows two dashes, and --help lists them")),
    }
}

/// clap forgets a replaced value, so the arguments are parsed again with every flag as a list.
fn parse_as_lists(command: &clap::Command, arguments: &[OsString]) -> Result<ArgMatches, clap::Error> {
    let as_list = |flag: clap::Arg| match flag.get_action() {
        ArgAction::Set if !flag.is_positional() => flag.action(ArgAction::Append),
        _ => flag,
    };
    mut_all_args(command.clone(), as_list).try_get_matches_from(arguments)
}

/// A notice for each flag whose value a later one replaces. It shows no values, as they may be secrets.
fn check_repeats(command: &clap::Command, lists: &ArgMatches) -> Result<Vec<String>, String> {
    let replaces = |flag: &&clap::Arg| matches!(flag.get_action(), ArgAction::Set) && !flag.is_positional();
    let Some((name, matches)) = lists.subcommand() else { return Ok(Vec::new()) };
    let mut notices = Vec::new();
    for id in flags_of(command, name).filter(replaces).map(|flag| flag.get_id().as_str()) {
        let values: Vec<Vec<_>> = matches.get_raw_occurrences(id).into_iter().flatten().map(Vec::from_iter).collect();
        if values.iter().all(|value| *value == values[0]) || (name, id) == ("serve", "model") {
            continue;
        }
        if id == "model" {
            return Err(format!(
                "--model is given more than once, and {name} takes one; `spillway serve` takes several"
            ));
        }
        notices.push(format!("--{} is given more than once, and only the last counts", id.replace('_', "-")));
    }
    Ok(notices)
}

pub(super) fn flags_of<'a>(
    command: &'a clap::Command,
    subcommand: &str,
) -> impl Iterator<Item = &'a clap::Arg> + use<'a> {
    [command].into_iter().chain(command.find_subcommand(subcommand)).flat_map(clap::Command::get_arguments)
}

/// The process's arguments with other servers' flags translated, and the notices about them.
fn arguments(command: &clap::Command) -> Result<(Vec<OsString>, Vec<String>), String> {
    // llama.cpp's short flag has two letters, which clap would take for two flags.
    let spelled = |word: OsString| if word == "-ot" { "--override-tensor".into() } else { word };
    let mut arguments: Vec<_> = env::args_os().map(spelled).collect();
    match arguments.iter().skip(1).position(|word| command.find_subcommand(word).is_some()) {
        Some(place) if arguments[place + 1] == "serve" => {
            let mut translation = foreign::translate(arguments.split_off(place + 2))?;
            translation.keep_key(|name| env::var_os(name))?;
            Ok(([arguments, translation.arguments].concat(), translation.notices))
        }
        _ => Ok((arguments, Vec::new())),
    }
}

/// Refuses flags that a running server would ignore. Their variables are let be, as they may be set for that server.
fn check_remote(matches: &ArgMatches) -> Result<(), String> {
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
        Some(flag) => Err(format!("--{} is for a model that {name} loads itself, so {when}", flag.replace('_', "-"))),
        None => Ok(()),
    }
}

/// Refuses workers that do not add up to whole groups.
pub(super) fn check_stages(command: &Command) -> Result<(), String> {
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

pub(super) fn environment(command: &clap::Command, matches: &ArgMatches) -> Environment {
    let Some((name, matches)) = matches.subcommand() else { return Vec::new() };
    let variable = |flag: &clap::Arg| {
        let values: Vec<_> = matches.get_raw(flag.get_id().as_str())?.collect();
        Some((variables::name_of(flag), values.join(",".as_ref())))
    };
    flags_of(command, name).filter_map(variable).collect()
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
