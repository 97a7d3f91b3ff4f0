//! `--config`: a TOML file, read as the flags that say the same. Each mistake is reported with its line.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Args, error::ErrorKind};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{EngineFlags, ModelFlags, PerModelFlags, SplitFlags, parse::one_line, values, variables};

const TABLES: &str = "models";
/// The flags that a table may have besides those of the workers and of [`PerModelFlags`].
const ALSO_PER_MODEL: [&str; 5] =
    ["device", "max_output_tokens", "sampling_defaults", "reasoning_parser", "tool_call_parser"];

#[derive(Default)]
pub struct ConfigFile {
    pub settings: Vec<Setting>,
    pub tables: Vec<ModelTable>,
}

pub struct Setting {
    /// The flag's id.
    pub id: String,
    /// None for a switch that is off.
    pub arguments: Vec<OsString>,
}

pub struct ModelTable {
    pub name: String,
    /// Its `model`, or else its name.
    pub model: OsString,
    pub settings: Vec<Setting>,
    /// Such as `spillway.toml, line 7`.
    pub place: String,
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    /// Reads no variables, so that a mistake in one is not laid to the file.
    command: &'a clap::Command,
}

impl ConfigFile {
    pub fn read(path: &Path, command: &clap::Command) -> Result<Self, String> {
        let text = values::text_file(path).map_err(|why| format!("--config {}: {why}", path.display()))?;
        Reader { path, text: &text, command }.read()
    }
}

impl Reader<'_> {
    fn read(&self) -> Result<ConfigFile, String> {
        // The parser's own report would show the line, which may hold a key.
        let root = DeTable::parse(self.text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let hint = match error.message().contains("escape") || error.message().contains("unicode") {
                true => "; put a path with backslashes in single quotes",
                false => "",
            };
            format!("{}: {}{hint}", self.place(at), error.message().replace('\n', "; "))
        })?;
        let mut file = ConfigFile::default();
        for (key, value) in root.get_ref() {
            match (&**key.get_ref(), value.get_ref()) {
                (TABLES, DeValue::Table(tables)) => {
                    for (name, table) in tables {
                        file.tables.push(self.table(name, table.get_ref())?);
                    }
                }
                (TABLES, _) => return Err(self.not_a_table(key)),
                _ => self.add(&mut file.settings, key, value.get_ref(), false)?,
            }
        }
        Ok(file)
    }

    fn table(&self, name: &Key<'_>, table: &DeValue<'_>) -> Result<ModelTable, String> {
        let DeValue::Table(table) = table else { return Err(self.not_a_table(name)) };
        let (place, mut settings) = (self.place(name.span().start), Vec::new());
        let name = values::word(name.get_ref()).map_err(|why| format!("{place}: a model's name: {why}"))?;
        let mut model = self.beside_file(&name, true);
        for (key, value) in table {
            match (&**key.get_ref(), value.get_ref()) {
                ("model", DeValue::String(given)) => model = self.beside_file(given, true),
                ("model", _) => return Err(format!("{}: `model` takes one string", self.place(key.span().start))),
                (_, value) => self.add(&mut settings, key, value, true)?,
            }
        }
        Ok(ModelTable { name, model, settings, place })
    }

    fn add(
        &self,
        settings: &mut Vec<Setting>,
        key: &Key<'_>,
        value: &DeValue<'_>,
        in_table: bool,
    ) -> Result<(), String> {
        let place = self.place(key.span().start);
        let flag = self.flag(key.get_ref(), value, in_table).map_err(|why| format!("{place}: {why}"))?;
        let (id, long) = (flag.get_id().to_string(), flag.get_long().unwrap_or_default());
        if settings.iter().any(|setting| setting.id == id) {
            return Err(format!("{place}: `{long}` is set twice"));
        }
        let arguments = self.arguments(flag, value).map_err(|why| format!("{place}: `{long}` {why}"))?;
        let line = ["spillway".into(), "serve".into()].into_iter().chain(arguments.clone());
        match self.command.clone().args_override_self(true).try_get_matches_from(line) {
            // What it needs beside it may follow.
            Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
                return Err(format!("{place}: {}", one_line(&error)));
            }
            _ => settings.push(Setting { id, arguments }),
        }
        Ok(())
    }

    fn flag(&self, key: &str, value: &DeValue<'_>, in_table: bool) -> Result<&Arg, String> {
        let is_table = |value: &DeValue<'_>| matches!(value, DeValue::Table(_));
        if is_table(value) || matches!(value, DeValue::Array(all) if all.iter().any(|it| is_table(it.get_ref()))) {
            return Err(format!(
                "there is no table `{key}`; a model's is [{TABLES}.NAME], with quotes around a name that has a dot"
            ));
        }
        let name = if key == "alias" { "aliases".into() } else { key.replace('_', "-") };
        let all = self
            .command
            .get_arguments()
            .chain(self.command.find_subcommand("serve").into_iter().flat_map(|it| it.get_arguments()));
        let flags = Vec::from_iter(all.filter(|flag| !flag.is_hide_set() && flag.get_id() != "config"));
        let Some(flag) = flags.iter().find(|flag| flag.get_long() == Some(&name)) else {
            let nearest = variables::nearest(flags.iter().filter_map(|flag| flag.get_long()), &name);
            return Err(format!("`{key}` is not a setting, and the nearest is `{nearest}`"));
        };
        if in_table && !is_per_model(flag) {
            return Err(format!("`{key}` is for the whole server, so it belongs above the first table"));
        }
        Ok(flag)
    }

    fn arguments(&self, flag: &Arg, value: &DeValue<'_>) -> Result<Vec<OsString>, &'static str> {
        let long = flag.get_long().unwrap_or_default();
        let with = |text: OsString| OsString::from_iter([format!("--{long}=").into(), text]);
        match (value, flag.get_action()) {
            (DeValue::Boolean(on), ArgAction::SetTrue) => Ok(Vec::from_iter(on.then(|| format!("--{long}").into()))),
            (_, ArgAction::SetTrue) => Err("takes true or false"),
            (DeValue::Array(all), action) => {
                let texts = all.iter().map(|it| self.text_of(flag, it.get_ref())).collect::<Result<Vec<_>, _>>()?;
                match action {
                    _ if texts.is_empty() => Err("is an empty list; fill it or leave it out"),
                    _ if flag.get_value_delimiter().is_some() => Ok(vec![with(texts.join(",".as_ref()))]),
                    ArgAction::Set if long != "model" => Err("takes one value"),
                    _ => Ok(texts.into_iter().map(with).collect()),
                }
            }
            _ => Ok(vec![with(self.text_of(flag, value)?)]),
        }
    }

    fn text_of(&self, flag: &Arg, value: &DeValue<'_>) -> Result<OsString, &'static str> {
        let kind = flag.get_value_names().and_then(|names| names.first()).map_or("", |name| name.as_str());
        Ok(match value {
            DeValue::String(text) if kind.contains("FILE") || kind.contains("DIR") => {
                self.beside_file(text, kind.contains("HUB_ID"))
            }
            DeValue::String(text) => (**text).into(),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).map_err(|_| "is too large")?.to_string().into()
            }
            DeValue::Float(number) => number.as_str().into(),
            DeValue::Boolean(on) => on.to_string().into(),
            _ => return Err("takes a string, a number, true or false"),
        })
    }

    /// A path starts from the file's folder, or with `~` from the home folder.
    fn beside_file(&self, given: &str, may_be_hub_id: bool) -> OsString {
        let in_home = Path::new(given).strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
        let path: PathBuf = in_home.unwrap_or_else(|| self.path.parent().unwrap_or(self.path).join(given));
        if may_be_hub_id && spillway_hub::is_hub_id(given) && !path.exists() { given.into() } else { path.into() }
    }

    fn not_a_table(&self, key: &Key<'_>) -> String {
        format!("{}: each model has a table of its own, which opens with [{TABLES}.NAME]", self.place(key.span().start))
    }

    fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }
}

type Key<'a> = Spanned<toml::de::DeString<'a>>;

fn is_per_model(flag: &Arg) -> bool {
    let groups =
        [ModelFlags::augment_args, EngineFlags::augment_args, SplitFlags::augment_args, PerModelFlags::augment_args];
    let own = groups.into_iter().fold(clap::Command::new("model"), |command, add| add(command));
    ALSO_PER_MODEL.contains(&flag.get_id().as_str()) || own.get_arguments().any(|it| it.get_id() == flag.get_id())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;
    use crate::args::Cli;

    fn read(text: &str) -> Result<String, String> {
        let file = Reader { path: "etc/s.toml".as_ref(), text, command: &Cli::command() }.read()?;
        let words = |settings: Vec<Setting>| settings.into_iter().flat_map(|setting| setting.arguments);
        let tables =
            file.tables.into_iter().flat_map(|it| [it.name.into(), it.model].into_iter().chain(words(it.settings)));
        Ok(Vec::from_iter(words(file.settings).chain(tables)).join(" ".as_ref()).to_string_lossy().replace('\\', "/"))
    }

    #[test]
    fn settings_become_flags() {
        let cases = [
            ("port = 0x10\nlibrary = true\ndeterministic = false", "--port=16 --library"),
            ("api_key = ['a', 'b']\nlog-level = 'warn'", "--api-key=a,b --log-level=warn"),
            ("model = ['a/b', './c']\nnum-tokens = 32_768", "--model=a/b --model=etc/./c --num-tokens=32768"),
            (
                "[models.z]\nmodel = 'a/b'\ntop-p = 0.9\n[models.'c/d']\nalias = 'e'",
                "z a/b --top-p=0.9 c/d c/d --aliases=e",
            ),
        ];
        for (text, flags) in cases {
            assert_eq!(read(text).as_deref(), Ok(flags));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let cases = [
            ("api-keys = 'sesame'", "the nearest is `api-key`"),
            ("api-key = sesame", "string"),
            ("port = 65536", "--port"),
            ("port = [1, 2]", "takes one value"),
            ("api-key = []", "empty list"),
            ("library = 'yes'", "true or false"),
            ("config = 'other.toml'", "not a setting"),
            ("models = { a = { port = 1 } }", "whole server"),
            ("models = { a = { temprature = 1 } }", "the nearest is `temperature`"),
            ("[[models]]", "[models.NAME]"),
            ("[model.a]", "[models.NAME]"),
            ("[models.qwen3.5]", "quotes"),
            ("model = \"C:\\Users\\me\"", "single quotes"),
            ("max_model_len = 2", "set twice"),
        ];
        for (line, words) in cases {
            let error = read(&format!("# é\r\nmax-model-len = 64\r\n{line}\r\n")).unwrap_err();
            assert!(error.starts_with("etc/s.toml, line 3: ") && error.contains(words), "{line}: {error}");
            assert!(!error.contains("sesame"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn windows_line_ends_change_nothing(
            lines in prop::collection::vec(select(vec![
                "port = 1", "port =", "[models.a]", "[models.b]", "top-k = 4", "device = ['cpu',", "'cpu']", "# é", "", "é = 1",
            ]), 0..6),
        ) {
            prop_assert_eq!(read(&lines.join("\n")), read(&lines.join("\r\n")));
        }
    }
}
