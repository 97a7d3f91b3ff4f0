//! Rewrites the flags of llama.cpp's, vLLM's and FreeToken's servers as ours, so that their users can keep a command.

mod table;

use std::{collections::HashMap, ffi::OsString};

use self::table::{Rule, Values};
use super::values;

#[derive(Default)]
pub struct Translation {
    pub arguments: Vec<OsString>,
    /// A line for each flag that has no effect.
    pub notices: Vec<String>,
    pages: Option<u32>,
    page_size: Option<u32>,
}

/// Takes the arguments that follow `serve`. Each flag is replaced where it stands, so a later one still wins.
pub fn translate(arguments: impl IntoIterator<Item = OsString>) -> Result<Translation, String> {
    let (mut arguments, mut it) = (arguments.into_iter().peekable(), Translation::default());
    let mut translated = HashMap::new();
    // As in `vllm serve MODEL`.
    if arguments.peek().is_some_and(is_value) {
        it.push("--model");
    }
    while let Some(argument) = arguments.next() {
        let flag = argument.to_str().unwrap_or_default();
        let (name, attached) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value.into())));
        let Some((name, takes, rule)) = table::find(name) else {
            it.push(argument);
            continue;
        };
        let given = match (takes, attached) {
            (Values::None, Some(_)) if matches!(rule, Rule::Becomes(_)) => {
                return Err(format!("{name} takes no value"));
            }
            (Values::None, attached) => attached,
            (_, attached) => attached.or_else(|| arguments.next_if(is_value)),
        };
        if given.is_none() && matches!(takes, Values::One | Values::Several) {
            return Err(format!("a value is required for '{name}'"));
        }
        while takes == Values::Several && arguments.next_if(is_value).is_some() {}
        let given = given.unwrap_or_default();
        let value = given.to_string_lossy().into_owned();
        match rule {
            Rule::Renamed(_, defaults) if defaults.contains(&&*value) => {}
            Rule::Renamed(ours, _) => it.push(OsString::from_iter([format!("--{ours}=").into(), given])),
            Rule::Becomes(ours) => it.push(ours),
            Rule::Ignored(why) => it.ignore(name, why),
            Rule::Only(harmless, why) if harmless.contains(&value.trim()) => it.ignore(name, why),
            Rule::Only(harmless, why) => {
                let but = if harmless.is_empty() || takes == Values::None { "" } else { " with this value" };
                return Err(format!("{name} is not supported{but}: {why}"));
            }
            Rule::Translated => match translated.insert(name, value.clone()) {
                None => {
                    it.translate(name, &value).map_err(|why| format!("invalid value {value:?} for '{name}': {why}"))?
                }
                Some(earlier) if earlier != value => return Err(format!("{name} is given twice, with two values")),
                Some(_) => {}
            },
        }
    }
    it.size_cache()?;
    Ok(it)
}

/// What to say of another server's flag that was given to a command other than `serve`.
pub fn advice(flag: &str) -> Option<String> {
    let (name, _, rule) = table::find(flag)?;
    Some(match rule {
        Rule::Renamed(ours, _) => format!("there is no {name} here; `spillway serve` takes it for --{ours}"),
        Rule::Becomes(ours) => format!("there is no {name} here; `spillway serve` takes it for {ours}"),
        Rule::Ignored(why) | Rule::Only(_, why) => format!("there is no {name}, as {why}"),
        Rule::Translated => {
            format!("there is no {name} here; docs/migrating.md says what `spillway serve` makes of it")
        }
    })
}

pub fn is_value(argument: &OsString) -> bool {
    !matches!(argument.as_encoded_bytes(), [b'-', second, ..] if !second.is_ascii_digit())
}

impl Translation {
    fn push(&mut self, argument: impl Into<OsString>) {
        self.arguments.push(argument.into());
    }

    fn ignore(&mut self, flag: &str, why: &str) {
        self.notices.push(format!("{flag} has no effect: {why}"));
    }

    fn translate(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        match (name, value) {
            ("--num-pages", _) => self.pages = Some(values::count(value)?),
            ("--page-size", _) => self.page_size = Some(values::count(value)?),
            ("--cache-type", "radix") => {}
            ("--cache-type", "naive") => self.push("--no-prefix-cache"),
            ("--cache-type", _) => return Err("use radix or naive"),
            ("--speculative-algorithm", "mtp") => self.push("--speculation=head"),
            ("--speculative-algorithm", "off") => self.push("--speculation=off"),
            ("--speculative-algorithm", _) => return Err("use off or mtp"),
            ("-ngl" | "--gpu-layers" | "--n-gpu-layers", "0") => self.push("--device=cpu"),
            ("-ngl" | "--gpu-layers" | "--n-gpu-layers", _) => {
                self.ignore(name, "every layer runs on the GPU, and experts that do not fit stay in host memory");
            }
            ("-a" | "--alias", _) => {
                let (first, others) = value.split_once(',').unzip();
                self.push(format!("--served-model-name={}", first.unwrap_or(value)));
                self.arguments.extend(others.map(|names| format!("--aliases={names}").into()));
            }
            ("--gpu" | "-mg" | "--main-gpu", _) => {
                let index: u16 = value.parse().map_err(|_| "give an index, or put a UUID in CUDA_VISIBLE_DEVICES")?;
                self.push(format!("--device=cuda:{index}"));
            }
            // What remains is `--cors-origins`.
            _ => {
                let origins = value.split(',').map(str::trim).filter(|origin| !origin.is_empty());
                origins.for_each(|origin| self.push(format!("--allow-origin={origin}")));
            }
        }
        Ok(())
    }

    fn size_cache(&mut self) -> Result<(), String> {
        match (self.pages, self.page_size) {
            (None, None) => {}
            (None, Some(_)) => self.ignore("--page-size", "the size of a KV page is fixed"),
            (Some(_), _) if self.has("num-tokens") => return Err("give either --num-pages or --num-tokens".into()),
            (Some(pages), size) => {
                self.push(format!("--num-tokens={}", u64::from(pages) * u64::from(size.unwrap_or(1))));
            }
        }
        Ok(())
    }

    fn has(&self, flag: &str) -> bool {
        let flag = format!("--{flag}");
        self.arguments.iter().any(|argument| argument.to_string_lossy().split('=').next() == Some(&flag))
    }

    /// A server that was behind their variable's key must not come up open. `variable` reads the environment.
    pub fn keep_key(&mut self, variable: impl Fn(&str) -> Option<OsString>) -> Result<(), String> {
        let has_own = self.has("api-key") || variable("SPILLWAY_API_KEY").is_some();
        let Some(key) = variable("FREETOKEN_API_KEY").filter(|_| !has_own) else { return Ok(()) };
        if key.to_string_lossy().trim().is_empty() {
            return Err("FREETOKEN_API_KEY is empty; give it a key, or unset it to serve without one".into());
        }
        self.push(OsString::from_iter(["--api-key=".into(), key]));
        self.notices.push("clients must send the key that FREETOKEN_API_KEY holds".into());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn line(text: &str) -> Result<Translation, String> {
        translate(text.split(' ').map(OsString::from))
    }

    fn theirs() -> impl Iterator<Item = &'static str> {
        table::flags().map(|(name, ..)| name)
    }

    #[test]
    fn flags_become_ours_where_they_stand() {
        let cases = [
            ("--model a --model-path=b=c --moe-backend fused", "--model a --model=b=c --moe-strategy=fused", 0),
            ("--num-pages 100 --port 1 --page-size=16", "--port 1 --num-tokens=1600", 0),
            ("--page-size 1 --cache-type naive --gpu 1", "--no-prefix-cache --device=cuda:1", 1),
            ("--cors-origins http://a,http://b,", "--allow-origin=http://a --allow-origin=http://b", 0),
            ("--speculative-algorithm mtp --speculative-num-steps 3", "--speculation=head --draft-tokens=3", 0),
            ("--moe-hybrid-max-fetch -1 --mm-disable a b --shell-mode stray", "stray", 3),
            ("-hf a/b:Q8_0 -c 0 -np -1 -ngl 99 -fa --jinja -fa on -t 4", "--model=a/b:Q8_0 --moe-cpu-threads=4", 4),
            (
                "-m a -a b,c,d -ngl 0 -c 64",
                "--model=a --served-model-name=b --aliases=c,d --device=cpu --max-model-len=64",
                0,
            ),
            (
                "a/b --max_num_seqs=2 --no-enable-prefix-caching",
                "--model a/b --max-running-requests=2 --no-prefix-cache",
                0,
            ),
            ("--cache-type radix --gpu 1 --gpu=1 --cors-origins=", "--device=cuda:1", 0),
            ("--hf-overrides {} --dtype=auto --moe-skip-minw 0 --kv-cache-dtype auto", "--kv-cache-dtype auto", 3),
        ];
        for (given, ours, notices) in cases {
            let it = line(given).unwrap();
            assert_eq!((it.arguments.join(" ".as_ref()), it.notices.len()), (ours.into(), notices), "{given}");
        }
        let refused = [
            "--gpu GPU-1f",
            "--gpu --port 1",
            "--attn --port 1",
            "--cache-type x",
            "--cache-type naive --cache-type radix",
            "--num-pages 0",
            "--cpu-moe --cpu-moe=false",
            "--ssl-keyfile a",
            "-m --port 1",
            "--num-pages 2 --num-tokens=2",
        ];
        for given in refused {
            assert!(line(given).is_err_and(|error| error.contains(given.split(' ').next().unwrap())), "{given}");
        }
    }

    #[test]
    fn no_flag_of_ours_is_shadowed_and_the_manual_has_them_all() {
        let command = crate::args::Cli::command();
        let ours: Vec<_> = command.find_subcommand("serve").unwrap().get_arguments().map(|it| it.get_long()).collect();
        for name in theirs() {
            assert!(!ours.contains(&Some(name.trim_start_matches("--"))), "{name}");
            assert_eq!(theirs().filter(|other| *other == name).count(), 1, "{name}");
            let manual = include_str!("../../../docs/migrating.md");
            assert!(["`", " "].iter().any(|end| manual.contains(&format!("`{name}{end}"))), "{name}");
        }
        for (_, rule) in table::TABLE {
            if let Rule::Renamed(name, _) | Rule::Becomes(name) = rule {
                let name = name.trim_start_matches("--").split('=').next();
                assert!(ours.contains(&name) || name == Some("log-level"), "{name:?}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn no_flag_of_theirs_swallows_one_of_ours(
            words in prop::collection::vec(prop_oneof![
                select(Vec::from_iter(theirs().map(String::from))),
                Just("--api-key".to_owned()),
                "-?[0-9]{1,11}|--=?|naive|é",
            ], 0..8),
        ) {
            if let Ok(it) = translate(words.iter().map(OsString::from)) {
                let kept = it.arguments.iter().filter(|word| *word == "--api-key").count();
                prop_assert_eq!(kept, words.iter().filter(|word| *word == "--api-key").count());
            }
        }
    }
}
