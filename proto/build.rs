//! Compiles the `.proto` files, with no need for `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=spillway");
    let files = ["encoder", "loader", "metrics", "scheduler", "stage", "worker"]
        .map(|name| format!("spillway/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    // Ordered maps give model metadata one encoding, and so one digest.
    // A request is cloned for each choice and each attempt, and those share its images.
    tonic_prost_build::configure().btree_map(".").bytes(".spillway.v1.Image.file").compile_fds(descriptors)?;
    Ok(())
}
