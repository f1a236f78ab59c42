//! Holds the dependency edges between the workspace's crates.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::Value;

const RUNTIMES: [&str; 5] = ["tokio", "async-io", "async-std", "smol", "async-executor"];

/// Each crate of the workspace, with the names of its dependencies that `counts` accepts.
fn dependencies(counts: impl Fn(&Value) -> bool) -> BTreeMap<String, BTreeSet<String>> {
    let arguments = [
        "metadata",
        "--no-deps",
        "--offline",
        "--format-version",
        "1",
    ];
    let output = Command::new(env!("CARGO"))
        .args(arguments)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let name = |item: &Value| item["name"].as_str().unwrap().to_owned();
    let edges = |package: &Value| {
        package["dependencies"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|edge| counts(edge))
            .map(name)
            .collect()
    };
    metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|package| (name(package), edges(package)))
        .collect()
}

#[test]
fn the_crates_have_exactly_the_edges_of_the_architecture() {
    let edges = dependencies(|edge| edge["path"].is_string());
    let expected: [(&str, &[&str]); 8] = [
        ("rdma-sys-gen", &[]),
        ("rdma-soft", &["rdma-sys-gen"]),
        ("rdma-core", &["rdma-soft", "rdma-sys-gen"]),
        ("rdma-mempool", &["rdma-core"]),
        ("rdma-rpc", &["rdma-core", "rdma-mempool"]),
        ("rdma-async", &["rdma-core", "rdma-mempool"]),
        (
            "rdma-kit",
            &[
                "rdma-async",
                "rdma-core",
                "rdma-mempool",
                "rdma-rpc",
                "rdma-soft",
            ],
        ),
        ("xtask", &[]),
    ];
    let expected = expected
        .map(|(name, edges)| (name.into(), edges.iter().map(|&edge| edge.into()).collect()));
    assert_eq!(edges, BTreeMap::from(expected));
}

#[test]
fn only_rdma_async_depends_on_a_runtime() {
    let is_runtime = |edge: &Value| {
        edge["kind"] != "dev" && RUNTIMES.iter().any(|runtime| edge["name"] == *runtime)
    };
    let mut users = dependencies(is_runtime);
    users.retain(|_, runtimes| !runtimes.is_empty());
    assert_eq!(Vec::from_iter(users.keys()), ["rdma-async"]);
}

#[test]
fn the_software_device_is_optional() {
    let required = dependencies(|edge| edge["kind"] != "dev" && edge["optional"] == false);
    assert!(required.values().all(|edges| !edges.contains("rdma-soft")));
}
