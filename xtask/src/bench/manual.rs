//! Reads and rewrites the parts of `docs/performance.md` that come from a run.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, bail};

use super::outcome::{Outcome, Sample};
use super::probe::NO_GPU;
use super::rig::SOFT_DEVICE;
use super::rows::Row;
use super::{chart, report};

const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/performance.svg";

pub fn write_timings(device: &str, method: &str, results: &[(&Row, Outcome)]) -> Result<()> {
    let mut text = format!(
        "{method}\n\n\
         | Row | Ours | | Baseline | | Ours / baseline (range) | Target |\n\
         |---|---|--:|---|--:|---|---|\n"
    );
    let mut bars = Vec::new();
    for (row, outcome) in results {
        let measured = match outcome {
            Outcome::Measured(measured) => measured,
            Outcome::Skipped(reason) if reason == NO_GPU => {
                let target: f64 = row.target.unwrap_or_default();
                text += &format!(
                    "| `{}` | {} | | {} | | Not measured: {reason} | ≥ {target} |\n",
                    row.id, row.title, row.baseline_title
                );
                continue;
            }
            Outcome::Skipped(reason) | Outcome::Failed(reason) => {
                bail!(
                    "{PAGE} takes only a whole run, and {} is missing: {reason}",
                    row.id
                )
            }
        };
        let cell = |sample: Sample| {
            let tail = report::percentiles(sample)
                .or(report::memory(sample))
                .or(report::cpu(sample))
                .map(|text| format!("<br>{text}"));
            row.unit.show(sample.per_second) + &tail.unwrap_or_default()
        };
        let cells = [
            format!("`{}`", row.id),
            row.title.into(),
            cell(measured.median.ours),
            row.baseline_title.into(),
            cell(measured.median.baseline),
            report::ratio(measured),
            row.verdict(measured.ratio),
        ];
        text += &format!("| {} |\n", cells.join(" | "));
        bars.push((*row, measured));
    }
    write_section(device, &text)?;
    if device == SOFT_DEVICE {
        fs::write(crate::workspace_root().join(CHART), chart::draw(&bars)?)?;
    }
    Ok(())
}

/// Replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->`.
pub fn write_section(name: &str, text: &str) -> Result<()> {
    let path = crate::workspace_root().join(PAGE);
    let page = with_section(&fs::read_to_string(&path)?, name, text)?;
    fs::write(&path, page).with_context(|| format!("cannot write {PAGE}"))
}

/// What stands there now, if the page has such a section.
pub fn read_section(name: &str) -> Result<Option<String>> {
    let page = fs::read_to_string(crate::workspace_root().join(PAGE))?;
    Ok(section(&page, name).map(|place| page[place].into()))
}

fn section(page: &str, name: &str) -> Option<Range<usize>> {
    let opening = format!("<!-- {name} -->\n");
    let start = page.find(&opening)? + opening.len();
    Some(start..start + page[start..].find(&format!("<!-- /{name} -->"))?)
}

fn with_section(page: &str, name: &str, text: &str) -> Result<String> {
    let place = section(page, name).with_context(|| {
        format!(
            "{PAGE} has no place for this run; add the lines <!-- {name} --> and <!-- /{name} -->"
        )
    })?;
    Ok([&page[..place.start], text, &page[place.end..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_section_changes() {
        let page = "a\n<!-- x -->\nold\n<!-- /x -->\n<!-- y -->\nkept\n<!-- /y -->\n";
        let rewritten = with_section(page, "x", "new\n").unwrap();
        assert_eq!(rewritten, page.replace("old", "new"));
        assert!(with_section(page, "z", "new\n").is_err());
    }
}
