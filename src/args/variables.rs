//! The `SPILLWAY_*` variables: which flag reads which, and which are mistakes.

use std::{env, ffi::OsStr};

use clap::builder::BoolishValueParser;

const PREFIX: &str = "SPILLWAY_";
/// Variables that stand for no flag: those of the GPU's back end, of a restart, and of the build and the tests' scripts.
const OTHERS: [&str; 8] =
    ["CUDA_TARGET", "NVRTC", "RESTART_STATE", "PARENT_PIPE", "STOP_EVENT_PID", "KERNEL_BUNDLE", "BIN", "EXE"];
const TESTS_PREFIX: &str = "SPILLWAY_TEST_";
/// A name this few edits from one of ours is a slip, even if the slip is in the prefix.
const MAX_EDITS: usize = 2;

pub fn name_of(flag: &clap::Arg) -> String {
    format!("{PREFIX}{}", flag.get_id().as_str().to_uppercase())
}

/// Has a flag read `SPILLWAY_<FLAG>` too, unless Kubernetes has taken that name.
pub fn attach(flag: clap::Arg) -> clap::Arg {
    let name = name_of(&flag);
    let is_taken = env::var_os(&name).is_some_and(|value| is_service_link(&name, &value));
    let takes_values = flag.get_action().takes_values();
    // What a command deletes or unloads, and whether it asks first, is never left to a variable.
    if flag.is_hide_set() && !takes_values || ["name", "yes"].contains(&flag.get_id().as_str()) {
        return flag;
    }
    let flag = if is_taken { flag } else { flag.env(name).hide_env_values(true) };
    if takes_values { flag.allow_negative_numbers(true) } else { flag.value_parser(BoolishValueParser::new()) }
}

/// Refuses a variable that is meant for Spillway and that nothing reads. Its value may be a secret, and is never shown.
pub fn check(command: &clap::Command) -> Result<(), String> {
    let known = known(command);
    env::vars_os().try_for_each(|(name, value)| {
        let name = name.to_string_lossy();
        // Windows reads a name in any case.
        check_one(&known, &if cfg!(windows) { name.to_uppercase() } else { name.into() }, &value)
    })
}

/// Those of every command, since one shell or container may run several.
fn known(command: &clap::Command) -> Vec<String> {
    let flags = command.get_subcommands().chain([command]).flat_map(clap::Command::get_arguments);
    flags.map(name_of).chain(OTHERS.map(|name| format!("{PREFIX}{name}"))).collect()
}

fn check_one(known: &[String], name: &str, value: &OsStr) -> Result<(), String> {
    if known.iter().any(|known| known == name) || name.starts_with(TESTS_PREFIX) || is_service_link(name, value) {
        return Ok(());
    }
    let spelled = name.to_uppercase().replace(['-', '.'], "_");
    let is_near = |known: &String| {
        known.len().abs_diff(spelled.len()) <= MAX_EDITS && strsim::osa_distance(known, &spelled) <= MAX_EDITS
    };
    if !spelled.starts_with(PREFIX) && !known.iter().any(is_near) {
        return Ok(());
    }
    let given = spelled.split_once('_').map_or(&*spelled, |parts| parts.1);
    let nearest = nearest(known.iter().map(|known| &known[PREFIX.len()..]), given);
    Err(format!("the variable {name} is not a setting, and the nearest is {PREFIX}{nearest}; rename it or unset it"))
}

/// The first of the names that are most like `given`.
pub fn nearest<'a>(names: impl DoubleEndedIterator<Item = &'a str>, given: &str) -> &'a str {
    // Edit distance finds a slip of the finger, and shared bigrams a word too many or too few.
    let likeness = |name| match strsim::damerau_levenshtein(name, given) {
        ..=1 => 2.0 + strsim::sorensen_dice(name, given),
        _ => strsim::normalized_damerau_levenshtein(name, given) + strsim::sorensen_dice(name, given),
    };
    names.rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

/// Whether Kubernetes sets it in every pod beside a Service, such as one named `spillway` or `spillway-gateway`.
fn is_service_link(name: &str, value: &OsStr) -> bool {
    let is_protocol = |word: &str| ["tcp", "udp", "sctp"].iter().any(|protocol| protocol.eq_ignore_ascii_case(word));
    let words: Vec<_> = name.split('_').collect();
    (1..words.len()).any(|start| match words[start..] {
        ["SERVICE", "HOST"] | ["SERVICE", "PORT", ..] => true,
        ["PORT"] => value.to_string_lossy().split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)),
        ["PORT", number, protocol] | ["PORT", number, protocol, "PROTO" | "PORT" | "ADDR"] => {
            number.parse::<u16>().is_ok() && is_protocol(protocol)
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::args::Cli;

    fn outcome(variable: &str) -> Result<(), String> {
        let (name, value) = variable.split_once('=').unwrap_or((variable, "sesame"));
        check_one(&known(&Cli::command()), name, value.as_ref())
    }

    #[test]
    fn a_mistake_is_refused_with_the_nearest_name_and_without_its_value() {
        let cases = [
            ("SPILLWAY_API_KEYS SPILLWAY_APIKEY SPILLWAY_KEY SPILLWAY__API_KEY", "API_KEY"),
            ("SPILWAY_API_KEY SPLILWAY_API_KEYS SPILLWAYAPI_KEY spillway_api_key SPILLWAY-API-KEY", "API_KEY"),
            ("SPILLWAY_PROT", "PORT"),
            ("SPILLWAY_CLUSTER_TOKENS", "CLUSTER_TOKEN"),
            ("SPILLWAY_CLEINT_TIMEOUT", "CLIENT_TIMEOUT"),
            ("SPILLWAY_MODEL_PATH SPILLWAY_MODELS", "MODEL"),
            ("SPILLWAY_METRIC_PORT=9090", "METRICS_PORT"),
        ];
        for (variables, nearest) in cases {
            for variable in variables.split(' ') {
                let error = outcome(variable).unwrap_err();
                assert!(error.contains(&format!("is {PREFIX}{nearest};")) && !error.contains("sesame"), "{error}");
            }
        }
    }

    #[test]
    fn what_others_set_is_let_be() {
        let variables = "PATH OPENAI_API_KEY RAILWAY_API_KEY SPILLWAY SPILLWAY_BIN SPILLWAY_TEST_DEVICE SPILLWAY_URL \
            SPILLWAY_LOG_LEVEL SPILLWAY_SERVICE_HOST SPILLWAY_GATEWAY_SERVICE_PORT SPILLWAY_GATEWAY_SERVICE_PORT_HTTP \
            SPILLWAY_GATEWAY_PORT=tcp://10.0.0.1:1919 SPILLWAY_GATEWAY_PORT_1919_TCP SPILLWAY_PORT_53_UDP_ADDR";
        for variable in variables.split(' ') {
            assert_eq!(outcome(variable), Ok(()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn no_slip_in_the_name_of_the_key_passes(at in 0..16usize, cut in 0..2usize, added in "[A-Za-z_é-]?") {
            let mut name = "SPILLWAY_API_KEY".to_owned();
            name.replace_range(at..at + cut, &added);
            prop_assert_eq!(outcome(&name).is_ok(), name == "SPILLWAY_API_KEY");
        }
    }
}
