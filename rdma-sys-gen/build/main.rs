//! Says where the bindings are. Only the `bindgen` and `abi-check` features need more than cargo.

#[cfg(feature = "abi-check")]
mod abi;
#[cfg(feature = "bindgen")]
mod bindings;

use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build");
    let folder = bindings_folder()?;
    println!("cargo::rustc-env=RDMA_BINDINGS={}", folder.display());
    #[cfg(feature = "abi-check")]
    abi::build(
        &folder_in("CARGO_MANIFEST_DIR")?.join("src").join(folder),
        &folder_in("OUT_DIR")?,
    )?;
    Ok(())
}

#[cfg(not(feature = "bindgen"))]
fn bindings_folder() -> Result<PathBuf, Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/generated");
    // Relative to `src`, because cargo keeps this script's output when a checkout is moved.
    Ok(PathBuf::from("generated"))
}

#[cfg(feature = "bindgen")]
fn bindings_folder() -> Result<PathBuf, Box<dyn Error>> {
    let folder = folder_in("OUT_DIR")?;
    let cm = cfg!(feature = "cm").then_some(bindings::CM);
    for library in [bindings::VERBS].into_iter().chain(cm) {
        for (name, code) in library.files()? {
            std::fs::write(folder.join(name), code)?;
        }
    }
    Ok(folder)
}

#[cfg(any(feature = "abi-check", feature = "bindgen"))]
fn folder_in(variable: &str) -> Result<PathBuf, String> {
    let folder = std::env::var_os(variable).ok_or_else(|| format!("cargo did not set {variable}"));
    folder.map(PathBuf::from)
}
