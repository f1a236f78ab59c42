//! perftest on soft0, beside UCX over shared memory.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::value_parser;

use super::{Packages, build_library, pair, preloaded};
use crate::packages;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    packages: Packages,
    /// How often to run each pair of programs
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
}

/// A program, and the column of its result row that holds the figure.
struct Probe {
    line: &'static str,
    column: usize,
}

struct Row {
    id: &'static str,
    unit: &'static str,
    ours: Probe,
    baseline: Probe,
}

const ROWS: [Row; 2] = [
    Row {
        id: "soft-latency",
        unit: "µs one way, median",
        ours: Probe {
            line: "ib_send_lat -F -s 32 -n 200000",
            column: 4,
        },
        baseline: Probe {
            line: "ucx_perftest -f -t tag_lat -s 32 -n 200000",
            column: 1,
        },
    },
    Row {
        id: "soft-bandwidth",
        unit: "MiB/s, mean",
        ours: Probe {
            line: "ib_write_bw -F -N -s 1048576 -n 3000",
            column: 3,
        },
        baseline: Probe {
            line: "ucx_perftest -f -t tag_bw -s 1048576 -n 3000 -w 100",
            column: 5,
        },
    },
];

pub fn run(options: &Options) -> Result<()> {
    if packages::host_has_apt() {
        packages::require(&["perftest", "ucx-utils"], options.packages.install)?;
    }
    let library = build_library()?;
    for row in &ROWS {
        let (mut ours, mut baseline, mut ratios) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..options.repeats {
            let figures = (
                row.ours.measure(Some(&library))?,
                row.baseline.measure(None)?,
            );
            ours.push(figures.0);
            baseline.push(figures.1);
            ratios.push(figures.0 / figures.1);
        }
        println!(
            "{} ({})\n  soft0 {}\n  UCX   {}\n  ratio {}",
            row.id,
            row.unit,
            summary(ours),
            summary(baseline),
            summary(ratios)
        );
    }
    Ok(())
}

impl Probe {
    fn measure(&self, library: Option<&Path>) -> Result<f64> {
        let pinned = |cpu: &str| -> Result<Command> {
            let mut command = library.map_or_else(
                || Ok(Command::new("taskset")),
                |library| preloaded(library, "taskset"),
            )?;
            command
                .args(["-c", cpu])
                .args(self.line.split(' '))
                .env("UCX_TLS", "posix,cma,self");
            Ok(command)
        };
        let row = pair::result_row(&pair::run(pinned("0")?, pinned("1")?)?.client)?;
        row.get(self.column)
            .copied()
            .ok_or_else(|| anyhow::anyhow!("`{}` printed too few columns", self.line))
    }
}

fn summary(mut figures: Vec<f64>) -> String {
    figures.sort_by(f64::total_cmp);
    let (least, median, most) = (
        figures[0],
        figures[figures.len() / 2],
        figures[figures.len() - 1],
    );
    format!("{median:.2} ({least:.2} to {most:.2})")
}
