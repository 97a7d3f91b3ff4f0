//! Rewrites the flags of FreeToken's `serve` as ours, so that its users can keep their command.

use std::{collections::HashMap, ffi::OsString};

use super::values;

/// Their name, and ours for the same thing.
const RENAMED: [(&str, &str); 5] = [
    ("model-path", "model"),
    ("moe-backend", "moe-strategy"),
    ("max-extend-length", "max-prefill-length"),
    ("speculative-num-steps", "draft-tokens"),
    ("speculative-draft-model-path", "draft-model"),
];

/// Flags that change FreeToken's output: the values that ask for what Spillway does anyway, and what that is.
const FIXED: [(&str, &[&str], &str); 8] = [
    ("hf-overrides", &["{}"], "the model's config.json is used as it is, so change that in a copy of its folder"),
    ("dummy-weight", &[], "the checkpoint's weights are always loaded"),
    ("model-source", &["huggingface"], "models come from the Hugging Face hub, or the mirror that HF_ENDPOINT names"),
    ("dtype", &["auto", "bfloat16"], "weights keep the checkpoint's format, which `spillway convert` can change"),
    ("online-quant", &["off"], "weights are not quantized as they load, but by `spillway convert`"),
    ("kv-cache-dtype", &["auto"], "the KV cache has 16 bits"),
    ("moe-skip-minw", &["0", "0.0"], "every routed expert is computed"),
    ("anthropic-inline-system", &["auto"], "the chat template decides where a late system message can go"),
];

/// Flags that cannot change the output here, and why they mean nothing.
const IGNORED: [(&str, &str); 22] = [
    ("online-quant-modules", "weights keep the checkpoint's format"),
    ("tensor-parallel-size tp-size disable-pynccl", super::TENSOR_PARALLEL),
    ("attention-backend attn nvfp4-backend quant-backend", "kernels are chosen by trying them; see --disable-kernels"),
    ("cuda-graph-max-bs graph scheduler-stream", "the worker decides how steps are launched"),
    ("num-tokenizer tokenizer-count", "the gateway does the tokenizing"),
    ("decode-log-interval moe-collect-stats enable-timings-report", "the figures are in /metrics and the console"),
    ("shell-mode", "`spillway chat` talks to this server"),
    ("enable-cache-report", "usage always counts cached tokens"),
    ("enable-special-token-ckpt", "prefixes are always reusable up to turns and tool calls"),
    ("kv-reserve-tokens", "memory moves between the KV cache and the expert cache as needed"),
    ("moe-cache-auto", "the expert cache is sized to fit unless a size is given"),
    ("moe-cache-scope moe-cache-split moe-cache-policy", "all layers share one expert cache"),
    ("moe-bank-profile moe-hot-frac", "experts are placed by their use while serving"),
    ("moe-cpu-layers moe-hybrid-max-fetch", "misses are split between the bus and the CPU by their measured rates"),
    ("moe-locked-fetch moe-locked-max-fetch", "the CPU computes the missed experts that are not pinned"),
    ("disable-moe-prefill-overlap moe-prefill-hit-d2d", "prefill copies only the experts that the cache lacks"),
    ("moe-skip-keep", "every routed expert is computed"),
    ("expert-load moe-disk-tier moe-ram-budget", "experts are loaded into host memory in one way"),
    ("embed-weights", "the memory plan places the embedding"),
    ("ple-backend ple-prefetch swa-decoder-replay", "it tunes FreeToken's own code for one family of models"),
    ("speculative-token-map", "it tunes FreeToken's own drafting; see --speculation"),
    (
        "mm-disable mm-encoder-weights mm-embed-cache-device mm-processor-kwargs \
         image-min-tokens image-max-tokens allowed-local-media-path",
        "images have fixed limits and come only in requests; see --text-model-only and --allowed-media-domains",
    ),
];

/// Those of the flags above that take no value.
const SWITCHES: &str = "dummy-weight disable-pynccl moe-collect-stats enable-timings-report shell-mode \
    enable-cache-report enable-special-token-ckpt moe-cache-auto disable-moe-prefill-overlap moe-prefill-hit-d2d";

/// Flags of theirs that take one value, and that it takes more than a new name to translate.
const TRANSLATED: [&str; 6] = ["speculative-algorithm", "num-pages", "page-size", "cache-type", "gpu", "cors-origins"];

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
    while let Some(argument) = arguments.next() {
        let flag = argument.to_str().and_then(|text| text.strip_prefix("--")).unwrap_or_default();
        let (name, attached) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let mut value = || match attached.map(OsString::from) {
            None if lists(SWITCHES, name) => Ok(String::new()),
            attached => {
                let value = attached.or_else(|| arguments.next_if(is_value));
                value.map(|value| value.to_string_lossy().into()).ok_or(format!("a value is required for '--{name}'"))
            }
        };
        if let Some((_, ours)) = RENAMED.iter().find(|(theirs, _)| *theirs == name) {
            it.push(format!("--{ours}{}", &flag[name.len()..]));
        } else if let Some((_, harmless, why)) = FIXED.iter().find(|(theirs, ..)| *theirs == name) {
            if !harmless.contains(&value()?.trim()) {
                let but = harmless.first().map_or(String::new(), |value| format!(" other than {value}"));
                return Err(format!("--{name}{but} would change the output, and is not supported: {why}"));
            }
            it.ignore(name, why);
        } else if let Some((_, why)) = IGNORED.iter().find(|(names, _)| lists(names, name)) {
            value()?;
            while name == "mm-disable" && arguments.next_if(is_value).is_some() {}
            it.ignore(name, why);
        } else if TRANSLATED.contains(&name) {
            let value = value()?;
            match translated.insert(name.to_owned(), value.clone()) {
                None => it
                    .translate(name, &value)
                    .map_err(|why| format!("invalid value {value:?} for '--{name}': {why}"))?,
                Some(earlier) if earlier != value => return Err(format!("--{name} is given twice, with two values")),
                Some(_) => {}
            }
        } else {
            it.push(argument);
        }
    }
    it.size_cache()?;
    Ok(it)
}

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

pub fn is_value(argument: &OsString) -> bool {
    !matches!(argument.as_encoded_bytes(), [b'-', second, ..] if !second.is_ascii_digit())
}

impl Translation {
    fn push(&mut self, argument: impl Into<OsString>) {
        self.arguments.push(argument.into());
    }

    fn ignore(&mut self, flag: &str, why: &str) {
        self.notices.push(format!("--{flag} has no effect: {why}"));
    }

    fn translate(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        match (name, value) {
            ("num-pages", _) => self.pages = Some(values::count(value)?),
            ("page-size", _) => self.page_size = Some(values::count(value)?),
            ("cache-type", "radix") => {}
            ("cache-type", "naive") => self.push("--no-prefix-cache"),
            ("cache-type", _) => return Err("use radix or naive"),
            ("speculative-algorithm", "mtp") => self.push("--speculation=head"),
            ("speculative-algorithm", "off") => self.push("--speculation=off"),
            ("speculative-algorithm", _) => return Err("use off or mtp"),
            ("gpu", _) => {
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
            (None, Some(_)) => self.ignore("page-size", "the size of a KV page is fixed"),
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
        let ignored = IGNORED.iter().flat_map(|ignored| ignored.0.split(' '));
        ignored.chain(FIXED.map(|fixed| fixed.0)).chain(RENAMED.map(|names| names.0)).chain(TRANSLATED)
    }

    #[test]
    fn flags_become_ours_where_they_stand() {
        let cases = [
            ("--model a --model-path=b=c --moe-backend fused", "--model a --model=b=c --moe-strategy fused", 0),
            ("--num-pages 100 --port 1 --page-size=16", "--port 1 --num-tokens=1600", 0),
            ("--page-size 1 --cache-type naive --gpu 1", "--no-prefix-cache --device=cuda:1", 1),
            ("--cors-origins http://a,http://b,", "--allow-origin=http://a --allow-origin=http://b", 0),
            ("--speculative-algorithm mtp --speculative-num-steps 3", "--speculation=head --draft-tokens 3", 0),
            ("--moe-hybrid-max-fetch -1 --mm-disable a b --shell-mode stray", "stray", 3),
            ("--cache-type radix --gpu 1 --gpu=1 --cors-origins=", "--device=cuda:1", 0),
            ("--hf-overrides {} --dtype=auto --moe-skip-minw 0 --kv-cache-dtype auto", "", 4),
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
            assert!(!ours.contains(&Some(name)), "--{name}");
            assert!(include_str!("../../docs/freetoken.md").contains(&format!("`--{name}")), "--{name}");
        }
        assert!(SWITCHES.split(' ').all(|switch| theirs().any(|name| name == switch)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn no_flag_of_theirs_swallows_one_of_ours(
            words in prop::collection::vec(prop_oneof![
                select(Vec::from_iter(theirs().map(|name| format!("--{name}")))),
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
