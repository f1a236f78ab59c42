//! Writes the two halves of the `abi` test, and compiles the one in C.
//!
//! What to measure is read from the bindings, and which inline functions exist from the headers,
//! so nothing can be left off a list.

mod inline;
mod layout;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

const INCLUDES: &str =
    "#include <stddef.h>\n#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n";
const INSTALL: &str = "the ABI check needs: apt-get install gcc libibverbs-dev librdmacm-dev";

/// The same questions in both languages.
struct Sources {
    c: String,
    rust: String,
}

pub fn build(bindings: &Path, out: &Path) -> Result<()> {
    let mut items = Vec::new();
    for file in ["verbs_types.rs", "cm_types.rs"] {
        items.extend(syn::parse_file(&fs::read_to_string(bindings.join(file))?)?.items);
    }
    let c_file = out.join("abi.c");
    fs::write(&c_file, INCLUDES)?;
    let headers = cc::Build::new()
        .file(&c_file)
        .try_expand()
        .context(INSTALL)?;

    let facts = layout::facts(&items);
    let verbs = inline::verbs(&String::from_utf8_lossy(&headers))?;
    fs::write(out.join("facts.rs"), facts.rust)?;
    fs::write(out.join("inline.rs"), verbs.rust)?;
    fs::write(out.join("spies.rs"), layout::spies(&items))?;
    fs::write(&c_file, [INCLUDES, &facts.c, &verbs.c].concat())?;
    // Only the test names the archive, so the library still links nothing.
    cc::Build::new()
        .file(&c_file)
        .cargo_metadata(false)
        .try_compile("rdma_abi")
        .context("the bindings name something that the installed headers lack")?;
    println!("cargo::rustc-link-search=native={}", out.display());
    Ok(())
}
