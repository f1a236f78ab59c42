//! How the bindings are generated. `cargo xtask codegen` compiles this file too.

use anyhow::{Context, Result, anyhow, ensure};
use bindgen::{Builder, CodegenConfig, EnumVariation, MacroTypeVariation, RustEdition, RustTarget};

const INSTALL: &str = "apt-get install libibverbs-dev librdmacm-dev libclang-dev";

/// A C library that gets a file of types and a function table.
pub struct Library {
    module: &'static str,
    table: &'static str,
    header: &'static str,
    /// The headers whose declarations belong to this library.
    own_files: &'static str,
    /// Types that come from `libc` or another module, because their layout depends on the target.
    foreign_types: &'static str,
    foreign_files: Option<&'static str>,
}

pub const VERBS: Library = Library {
    module: "verbs",
    table: "Verbs",
    header: "infiniband/verbs.h",
    own_files: r".*/infiniband/verbs(_api)?\.h",
    foreign_types: "_*pthread_.*|__atomic_wide_counter.*|timespec",
    foreign_files: None,
};

pub const CM: Library = Library {
    module: "cm",
    table: "ConnectionManager",
    header: "rdma/rdma_cma.h",
    own_files: r".*/rdma/rdma_cma\.h",
    foreign_types: "sockaddr.*|in6?_.*|sa_family_t|_*socklen_t|__(be|u)(8|16|32|64)",
    foreign_files: Some(r".*/(infiniband/verbs.*|ib_user_.*|bits/.*)\.h"),
};

impl Library {
    /// The name and the code of each of its files.
    pub fn files(&self) -> Result<[(String, String); 2]> {
        Ok([
            (format!("{}_types.rs", self.module), self.types()?),
            (format!("{}_table.rs", self.module), self.table()?),
        ])
    }

    fn types(&self) -> Result<String> {
        self.generate(CodegenConfig::TYPES | CodegenConfig::VARS)
    }

    /// Turns bindgen's `extern` block into the input of `function_table!`, so nothing is linked.
    fn table(&self) -> Result<String> {
        const OPENING: &str = "unsafe extern \"C\" {";
        let functions = self.generate(CodegenConfig::FUNCTIONS)?;
        ensure!(
            functions.matches(OPENING).count() == 1,
            "bindgen did not write one extern block for {}",
            self.header
        );
        Ok(functions.replace(OPENING, &format!("function_table! {{\n    {};", self.table)))
    }

    fn generate(&self, items: CodegenConfig) -> Result<String> {
        let builder = self.builder()?.with_codegen_config(items);
        // bindgen panics when it cannot load libclang.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder.generate()))
            .map_err(|_| anyhow!("bindgen needs libclang: {INSTALL}"))?
            .map(|bindings| bindings.to_string())
            .with_context(|| format!("cannot read <{}>: {INSTALL}", self.header))
    }

    fn builder(&self) -> Result<Builder> {
        let target = RustTarget::stable(85, 0).map_err(|error| anyhow!("{error}"))?;
        let builder = Builder::default()
            .header_contents("wrapper.h", &format!("#include <{}>", self.header))
            .rust_target(target)
            .rust_edition(RustEdition::Edition2024)
            .use_core()
            .allowlist_file(self.own_files)
            .blocklist_type(self.foreign_types)
            // A Rust enum would make an unknown value from a newer device undefined behaviour.
            .default_enum_style(EnumVariation::Consts)
            .default_macro_constant_type(MacroTypeVariation::Unsigned)
            .prepend_enum_name(false)
            .parse_callbacks(Box::new(ForeignTypesAreCopy))
            .derive_default(true)
            .derive_debug(false)
            .disable_header_comment()
            .generate_comments(false)
            .layout_tests(false)
            .merge_extern_blocks(true);
        Ok(match self.foreign_files {
            Some(files) => builder.blocklist_file(files),
            None => builder,
        })
    }
}

/// Without this, bindgen wraps the members of unions that hold a foreign type.
#[derive(Debug)]
struct ForeignTypesAreCopy;

impl bindgen::callbacks::ParseCallbacks for ForeignTypesAreCopy {
    fn blocklisted_type_implements_trait(
        &self,
        _name: &str,
        derive: bindgen::callbacks::DeriveTrait,
    ) -> Option<bindgen::callbacks::ImplementsTrait> {
        use bindgen::callbacks::{DeriveTrait, ImplementsTrait};
        Some(match derive {
            DeriveTrait::Copy => ImplementsTrait::Yes,
            _ => ImplementsTrait::Manually,
        })
    }
}
