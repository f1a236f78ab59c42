//! Decides from the output of a test run whether it passed.

use std::fmt;

use anyhow::{Result, ensure};

/// The runner prints this and a name before each executable.
pub const BEGIN: &str = "== test executable: ";
/// The runner prints this and the exit status after each executable.
pub const END: &str = "== exit status: ";

/// The executable that holds the device tests. It prints [`DEVICE`] and the device it opened.
pub const SUITE: &str = "suite";
const DEVICE: &str = "test device: ";
const RESULT: &str = "test result: ";

pub struct Expectation<'a> {
    pub device: &'a str,
    pub executables: usize,
    /// A filter may leave out every device test.
    pub filtered: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    passed: u64,
    failed: u64,
    skipped: u64,
}

impl Counts {
    /// Reads libtest's `ok. 3 passed; 0 failed; 1 ignored; ...`.
    fn parse(result: &str) -> Option<Self> {
        let count = |label: &str| -> Option<u64> {
            let text = result
                .split(';')
                .find_map(|part| part.strip_suffix(label))?;
            text.split_whitespace().last()?.parse().ok()
        };
        Some(Self {
            passed: count("passed")?,
            failed: count("failed")?,
            skipped: count("ignored")?,
        })
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            failed,
            skipped,
        } = self;
        write!(
            formatter,
            "{passed} passed, {failed} failed, {skipped} skipped"
        )
    }
}

/// What one executable reported.
#[derive(Default)]
struct Run {
    name: String,
    devices: Vec<String>,
    counts: Option<Counts>,
    status: Option<u8>,
}

impl Run {
    fn problem(&self) -> Option<String> {
        let problem = match (self.counts, self.status) {
            (
                Some(Counts {
                    failed: failed @ 1..,
                    ..
                }),
                _,
            ) => format!("{failed} failed"),
            (_, None) => "did not finish".to_owned(),
            (_, Some(status @ 1..)) => format!("exited with status {status}"),
            (None, Some(0)) => "exited without a test result".to_owned(),
            (Some(_), Some(0)) => return None,
        };
        Some(format!("{}: {problem}", self.name))
    }
}

pub struct Transcript {
    runs: Vec<Run>,
}

impl Transcript {
    pub fn parse(output: &str) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for line in output.lines() {
            if let Some(name) = line.strip_prefix(BEGIN) {
                runs.push(Run {
                    name: name.to_owned(),
                    ..Run::default()
                });
            }
            let Some(run) = runs.last_mut() else { continue };
            // These two may follow a line that a test left unfinished.
            if let Some((_, status)) = line.rsplit_once(END) {
                run.status = status.parse().ok();
            } else if let Some((_, device)) = line.rsplit_once(DEVICE) {
                run.devices.push(device.trim().to_owned());
            } else if let Some(result) = line.strip_prefix(RESULT) {
                // The last one counts: a test's child process may print one too.
                run.counts = Counts::parse(result);
            }
        }
        Self { runs }
    }

    /// An executable that went wrong without reporting a failed test counts as one failure.
    pub fn totals(&self) -> Counts {
        let mut totals = Counts::default();
        for run in &self.runs {
            let counts = run.counts.unwrap_or_default();
            totals.passed += counts.passed;
            totals.failed += counts.failed.max(run.problem().is_some().into());
            totals.skipped += counts.skipped;
        }
        totals
    }

    pub fn judge(&self, expected: &Expectation<'_>) -> Result<()> {
        for device in self.runs.iter().flat_map(|run| &run.devices) {
            ensure!(
                device == expected.device,
                "the tests ran on {device}, not on {}",
                expected.device
            );
        }
        let problems: Vec<String> = self.runs.iter().filter_map(Run::problem).collect();
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        ensure!(
            self.runs.len() == expected.executables,
            "{} of {} test executables ran",
            self.runs.len(),
            expected.executables
        );
        ensure!(self.totals().passed > 0, "no test ran");
        let suites = || self.runs.iter().filter(|run| run.name == SUITE);
        ensure!(
            suites().any(|suite| !suite.devices.is_empty()),
            "no test target `{SUITE}` printed `{DEVICE}NAME`, so nothing shows that {} was used",
            expected.device
        );
        ensure!(
            expected.filtered
                || suites().any(|suite| suite.counts.is_some_and(|counts| counts.passed > 0)),
            "no device test ran"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON_RXE: &str = "test device: rxe0\n";

    fn result(passed: u64, failed: u64, ignored: u64) -> String {
        format!(
            "test result: ok. {passed} passed; {failed} failed; {ignored} ignored; 0 measured; 9 filtered out; finished in 0.1s\n"
        )
    }

    /// Two unit tests pass, and then the suite prints `lines`.
    fn transcript(lines: &[&str], status: Option<u8>) -> Transcript {
        let end = status
            .map(|status| format!("{END}{status}\n"))
            .unwrap_or_default();
        Transcript::parse(&format!(
            "{BEGIN}unit\n{}{END}0\n{BEGIN}suite\n{}{end}",
            result(2, 0, 0),
            lines.concat()
        ))
    }

    fn verdict(transcript: &Transcript, executables: usize, filtered: bool) -> String {
        let verdict = transcript.judge(&Expectation {
            device: "rxe0",
            executables,
            filtered,
        });
        verdict.map_or_else(|error| error.to_string(), |()| "pass".to_owned())
    }

    #[test]
    fn a_clean_run_passes_and_is_summed() {
        let run = transcript(&[ON_RXE, &result(7, 0, 0), &result(3, 0, 1)], Some(0));
        assert_eq!(verdict(&run, 2, false), "pass");
        assert_eq!(run.totals().to_string(), "5 passed, 0 failed, 1 skipped");
    }

    #[test]
    fn a_failed_test_fails_whatever_the_status() {
        for status in [0, 101] {
            let run = transcript(&[ON_RXE, &result(3, 2, 0)], Some(status));
            assert_eq!(verdict(&run, 2, false), "suite: 2 failed");
            assert_eq!(run.totals().failed, 2);
        }
    }

    #[test]
    fn an_abnormal_end_counts_as_one_failure() {
        for (last_line, status, expected) in [
            ("test a ... ", None, "suite: did not finish"),
            (
                "test a ... ",
                Some(0),
                "suite: exited without a test result",
            ),
            (&result(1, 0, 0), Some(139), "suite: exited with status 139"),
        ] {
            let run = transcript(&[ON_RXE, last_line], status);
            assert_eq!(verdict(&run, 2, false), expected);
            assert_eq!(run.totals().failed, 1);
        }
    }

    #[test]
    fn any_other_device_fails() {
        let run = transcript(&[ON_RXE, "test device: rxe01\n", &result(3, 0, 0)], Some(0));
        assert_eq!(
            verdict(&run, 2, false),
            "the tests ran on rxe01, not on rxe0"
        );
    }

    #[test]
    fn an_unnamed_device_fails() {
        let run = transcript(&[&result(3, 0, 0)], Some(0));
        assert!(verdict(&run, 2, true).contains("nothing shows that rxe0 was used"));
    }

    #[test]
    fn a_missing_executable_fails() {
        let run = transcript(&[ON_RXE, &result(3, 0, 0)], Some(0));
        assert_eq!(verdict(&run, 3, false), "2 of 3 test executables ran");
    }

    #[test]
    fn skipped_tests_did_not_run() {
        let run = Transcript::parse(&format!(
            "{BEGIN}suite\n{ON_RXE}{}{END}0\n",
            result(0, 0, 4)
        ));
        assert_eq!(verdict(&run, 1, true), "no test ran");
    }

    #[test]
    fn only_a_filter_excuses_a_run_without_device_tests() {
        let run = transcript(&[ON_RXE, &result(0, 0, 4)], Some(0));
        assert_eq!(verdict(&run, 2, false), "no device test ran");
        assert_eq!(verdict(&run, 2, true), "pass");
    }
}
