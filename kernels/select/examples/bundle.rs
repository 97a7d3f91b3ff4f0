//! Compiles the NVIDIA kernels to PTX, for a build to embed: see CONTRIBUTING.md.

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use spillway_ir::Format;
use spillway_kernels::catalog::{Architecture, bundle};

#[derive(Parser)]
struct Flags {
    /// The file to write, which SPILLWAY_KERNEL_BUNDLE then names to Cargo. Kernels that it already has are kept
    out: PathBuf,
    /// Only for weights in these formats [default: all]
    #[arg(long, value_delimiter = ',', value_parser = format)]
    formats: Vec<Format>,
    /// Only for these cards, such as sm_86 [default: all]
    #[arg(long, value_delimiter = ',')]
    targets: Vec<Architecture>,
}

fn format(name: &str) -> Result<Format, String> {
    let names = || Vec::from_iter(Format::ALL.iter().map(|format| format.name())).join(", ");
    Format::ALL.iter().copied().find(|format| format.name() == name).ok_or_else(|| format!("there are {}", names()))
}

fn run(Flags { out, formats, targets }: Flags) -> Result<(), Box<dyn Error>> {
    let formats = if formats.is_empty() { Format::ALL } else { &formats };
    let targets = if targets.is_empty() { &Architecture::KNOWN[..] } else { &targets };
    // A path that cannot be written shows now, and not after the compiling.
    let draft = out.with_added_extension("draft");
    let write = |bytes: &[u8]| std::fs::write(&draft, bytes).map_err(|error| format!("{}: {error}", out.display()));
    write(&[]).and_then(|()| std::fs::remove_file(&draft).map_err(|error| error.to_string()))?;
    let bytes = bundle(targets, formats, &std::fs::read(&out).unwrap_or_default(), |done, all| {
        if done % 100 == 0 || done == all {
            eprintln!("compiled {done} of {all} kernels");
        }
    })?;
    write(&bytes)?;
    std::fs::rename(&draft, &out)?;
    eprintln!("wrote {:.1} MB to {}", bytes.len() as f64 / 1e6, out.display());
    Ok(())
}

fn main() {
    if let Err(error) = run(Flags::parse()) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
