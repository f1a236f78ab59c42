//! Lists the inline functions of the headers.

use anyhow::Result;
use regex_lite::Regex;

use super::Sources;

/// In C, a pointer `c_NAME` to each function. In Rust, a call of `inline_verbs!` that names them
/// all, each with one `_` for a parameter.
pub fn verbs(headers: &str) -> Result<Sources> {
    let definition = Regex::new(r"static\s+inline\s[^(;]*?\b(_*(?:ibv|rdma)_\w+)\s*\(([^)]*)\)")?;
    let (mut c, mut list) = (String::new(), String::new());
    for found in definition.captures_iter(headers) {
        let (name, parameters) = (&found[1], found[2].split(',').count());
        c += &format!("void (*const c_{name})(void) = (void (*)(void)){name};\n");
        list += &format!("{name} c_{name} ({})\n", vec!["_"; parameters].join(" "));
    }
    Ok(Sources {
        c,
        rust: format!("inline_verbs! {{\n{list}}}\n"),
    })
}
