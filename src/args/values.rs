//! Parsers for the values of flags. Each error says what would be accepted.

use std::fs::{self, File};
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use bytesize::ByteSize;
use spillway_worker::Strategy;

/// The limit for a file of settings, keys or a template.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// `None` is `auto`.
#[derive(Debug, Clone, Copy)]
pub struct StrategyChoice(pub Option<Strategy>);

pub fn strategy(text: &str) -> Result<StrategyChoice, &'static str> {
    let fixed = [Strategy::Resident, Strategy::Offload, Strategy::Hybrid, Strategy::Cpu];
    // FreeToken's word for it.
    let text = if text == "fused" { Strategy::Resident.name() } else { text };
    match fixed.into_iter().find(|strategy| strategy.name() == text) {
        None if text != "auto" => Err("use auto, resident, offload, hybrid or cpu"),
        choice => Ok(StrategyChoice(choice)),
    }
}

/// Bytes. A small number with no unit is surely a slip: `16` for `16GiB`.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let bare = text.parse::<f64>().is_ok_and(|bytes| bytes != 0.0 && bytes < 1024.0);
    let size = ByteSize::from_str(text).ok().filter(|size| !bare && size.0 < 1 << 60);
    size.map(|size| size.0).ok_or("give a size with its unit, such as 16GiB or 512MiB")
}

/// A count with a worker's own limits. Left to the worker, the mistake would only make `serve` restart it.
pub fn within(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let count = text.parse::<u32>().ok().filter(|&count| range.contains(&(count as usize)));
        count.ok_or_else(|| format!("give a whole number from {} to {}", range.start(), range.end()))
    }
}

pub fn between(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("give a number from {} to {}", range.start(), range.end()))
    }
}

pub fn folder(text: &str) -> Result<PathBuf, String> {
    fs::read_dir(text).map(|_| text.into()).map_err(|error| format!("cannot list it: {error}"))
}

/// A file's text, without a byte-order mark. Windows PowerShell writes UTF-16.
pub fn text_file(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MAX_TEXT_BYTES {
        return Err("it is over the limit of 1 MiB".into());
    }
    let text = match bytes.strip_prefix(b"\xff\xfe").map(<[u8]>::as_chunks) {
        Some((pairs, [])) => String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(u16::from_le_bytes))).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    Ok(text.ok_or("it is not text in UTF-8")?.trim_start_matches('\u{feff}').into())
}

pub fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&ratio| ratio > 0.0 && ratio <= 1.0).ok_or("give a number above 0 and at most 1")
}

pub fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..=2.0).contains(number)).ok_or("give a number from 0 to 2")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("give a number from 0 to 1")
}

pub fn count(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("give a whole number from 1 to 4294967295")
}

pub fn word(text: &str) -> Result<String, &'static str> {
    let fits = !text.trim().is_empty() && !text.contains(char::is_control);
    fits.then(|| text.to_owned()).ok_or("it must not be empty or hold control characters")
}

/// A scheduler's address, as a URL.
pub fn address(text: &str) -> Result<String, &'static str> {
    let authority = text.strip_prefix("http://").unwrap_or(text);
    let plain = |c: char| c.is_ascii_alphanumeric() || "-._[]:".contains(c);
    match authority.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && host.chars().all(plain) && port.parse::<u16>().is_ok() => {
            Ok(format!("http://{authority}"))
        }
        _ => Err("give HOST:PORT, such as 127.0.0.1:1920"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, strategy::Strategy, test_runner::RngSeed};
    use spillway_kernels::watchdog::Injection;
    use spillway_worker::DeviceSpec;

    use super::*;
    use crate::args::{Case, Url};

    /// Text made of what flags' values are made of, and of any character.
    fn near_values() -> impl Strategy<Value = String> {
        let words = "0|1|16|1024|4294967296|18446744073709551616|1e309|.|-|+| |:|/|[|]|*|e|NaN|inf|B|k|GiB|EiB|\
            cpu|cuda|hip|auto|hang|serving|http://|localhost|１６|\0";
        let part = prop_oneof![9 => select(Vec::from_iter(words.split('|').map(String::from))), 1 => any::<char>().prop_map(String::from)];
        prop::collection::vec(part, 0..7).prop_map(|parts| parts.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_is_refused_or_means_the_same_when_written_again(text in near_values()) {
            prop_assert!(size(&text).ok().is_none_or(|bytes| bytes < 1024 || size(&bytes.to_string()) == Ok(bytes)));
            prop_assert!(ratio(&text).ok().is_none_or(|share| share > 0.0 && share <= 1.0));
            prop_assert!(count(&text).ok().is_none_or(|count| count > 0));
            prop_assert!(address(&text).ok().is_none_or(|url| address(&url).as_ref() == Ok(&url)));
            prop_assert!(text.parse::<DeviceSpec>().ok().is_none_or(|spec| spec.to_string().parse() == Ok(spec)));
            prop_assert!(text.parse::<Case>().ok().is_none_or(|case| case.to_string().parse::<Case>().ok() == Some(case)));
            prop_assert!(text.parse::<Url>().ok().is_none_or(|url| url.to_string().parse::<Url>().is_ok()));
            prop_assert!(text.parse::<Injection>().is_err() || text.starts_with("hang:"));
        }

        #[test]
        fn a_size_is_its_number_times_its_unit(
            number in 1..1u64 << 19,
            unit in select(vec![("KiB", 1u64 << 10), (" mib", 1 << 20), ("GiB", 1 << 30), ("GB", 1_000_000_000), ("M", 1_000_000)]),
        ) {
            prop_assert_eq!(size(&format!("{number}{}", unit.0)), Ok(number * unit.1));
        }
    }

    #[test]
    fn sizes() {
        let good = [("16GiB", 16 << 30), ("1.5 gib", 3 << 29), ("2GB", 2_000_000_000), ("0", 0), ("65536", 65536)];
        for (text, bytes) in good {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "16", "0.5", "-1GiB", "-4096", "GiB", "1 lot", "NaN", "inf", "1e30", "99999999999TiB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn addresses() {
        assert_eq!(address("[::1]:1920").unwrap(), "http://[::1]:1920");
        assert_eq!(address("http://scheduler.ns:1").unwrap(), "http://scheduler.ns:1");
        for text in ["", "host", ":1", "host:", "host:65536", "https://host:1", "a b:1"] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
