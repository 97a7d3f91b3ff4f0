//! Works out each offered model's settings. Its table in `--config` wins, then the command line, then the variables,
//! and then the rest of the file.

use std::ffi::OsString;

use clap::{ArgMatches, CommandFactory, FromArgMatches, parser::ValueSource};

use super::config_file::{ConfigFile, ModelTable};
use super::parse::{check_stages, environment, flags_of, one_line};
use super::{Cli, Command, ModelSettings, OfferedSettings};

/// The flags that only the first `--model` gets.
const OF_THE_FIRST: [&str; 4] = ["served_model_name", "aliases", "mmproj", "draft_model"];

/// Adds what `--config` says of the whole server to a `serve` command, and returns the models' tables.
pub fn add_config_file(command: &clap::Command, arguments: &mut Vec<OsString>) -> Result<Vec<ModelTable>, String> {
    // A flag may need another that only the file has. Mistakes show when the whole is parsed.
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(&*arguments) else {
        return Ok(Vec::new());
    };
    let Some(("serve", given)) = matches.subcommand() else { return Ok(Vec::new()) };
    let Some(path) = given.get_raw("config").and_then(|mut values| values.next_back()) else { return Ok(Vec::new()) };
    let file = ConfigFile::read(path.as_ref(), &Cli::command())?;
    arguments.extend(file.settings.into_iter().filter(|it| !is_given(given, &it.id)).flat_map(|it| it.arguments));
    Ok(file.tables)
}

fn is_given(matches: &ArgMatches, id: &str) -> bool {
    matches.value_source(id).is_some_and(|source| source != ValueSource::DefaultValue)
}

/// `given` is the whole `serve` command, with every flag parsed as a list.
pub fn resolve(command: &clap::Command, given: &ArgMatches, tables: &[ModelTable]) -> Result<OfferedSettings, String> {
    let has_library = given.get_flag("library") || given.contains_id("models_dir");
    let listed = is_given(given, "model") || tables.is_empty() && !has_library;
    let mut models: Vec<(OsString, Option<&ModelTable>)> = Vec::new();
    for model in given.get_raw("model").into_iter().flatten().filter(|_| listed) {
        let table = tables.iter().find(|table| *table.name == *model).or(tables.iter().find(|it| it.model == model));
        let model = table.map_or(model, |table| &table.model);
        if !models.iter().any(|(known, its)| known == model && its.map(|it| &it.name) == table.map(|it| &it.name)) {
            models.push((model.into(), table));
        }
    }
    for table in tables {
        if !models.iter().any(|(_, its)| its.is_some_and(|it| it.name == table.name)) {
            models.push((table.model.clone(), Some(table)));
        }
    }
    if let Some(flag) = OF_THE_FIRST.iter().find(|flag| models.is_empty() && is_given(given, flag)) {
        return Err(format!("--{} is for the first --model, and there is none", flag.replace('_', "-")));
    }
    let named = models.into_iter().enumerate().map(|(index, (model, table))| {
        let mut settings = settings_of(command, given, table, index == 0)?;
        settings.args.model.model = model;
        Ok(settings)
    });
    let named = named.collect::<Result<_, String>>()?;
    let library = has_library.then(|| settings_of(command, given, None, false)).transpose()?;
    Ok(OfferedSettings { named, library: library.map(Box::new) })
}

fn settings_of(
    command: &clap::Command,
    given: &ArgMatches,
    table: Option<&ModelTable>,
    is_first: bool,
) -> Result<ModelSettings, String> {
    let own = table.map_or(&[][..], |table| &table.settings);
    let has_own = |id: &str| own.iter().any(|setting| setting.id == id);
    let mut arguments = vec![OsString::from("spillway"), "serve".into()];
    let mut flags = Vec::from_iter(flags_of(command, "serve").filter(|flag| {
        let id = flag.get_id().as_str();
        given.value_source(id) == Some(ValueSource::CommandLine)
            && !has_own(id)
            && (is_first || !OF_THE_FIRST.contains(&id))
    }));
    // One flag may replace another that came before it.
    flags.sort_by_key(|flag| given.indices_of(flag.get_id().as_str()).and_then(Iterator::last));
    for flag in flags {
        let long = flag.get_long().unwrap_or_default();
        for values in given.get_raw_occurrences(flag.get_id().as_str()).into_iter().flatten() {
            arguments.push(match flag.get_action().takes_values() {
                true => OsString::from_iter([format!("--{long}=").into(), Vec::from_iter(values).join(",".as_ref())]),
                false => format!("--{long}").into(),
            });
        }
    }
    arguments.extend(own.iter().flat_map(|setting| setting.arguments.clone()));

    let place = |why: String| table.map_or(why.clone(), |table| format!("{}: {why}", table.place));
    let matches = command.clone().try_get_matches_from(arguments).map_err(|error| place(one_line(&error)))?;
    let cli = Cli::from_arg_matches(&matches).map_err(|error| place(one_line(&error)))?;
    check_stages(&cli.command).map_err(place)?;
    let Command::Serve(mut args) = cli.command else { unreachable!("the arguments begin with `serve`") };
    if !is_first && !has_own("aliases") {
        args.per_model.aliases.clear();
    }
    if !has_own("served_model_name") {
        let shared = args.model.served_model_name.take().filter(|_| is_first);
        args.model.served_model_name = shared.or(table.map(|table| table.name.clone()));
    }
    Ok(ModelSettings { args: *args, environment: environment(command, &matches) })
}
