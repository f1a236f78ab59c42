//! Writes POSIX shell scripts whose words may hold any bytes.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

#[derive(Default)]
pub struct Script(Vec<u8>);

impl Script {
    /// Appends shell code as it is.
    pub fn code(&mut self, code: &str) -> &mut Self {
        self.0.extend_from_slice(code.as_bytes());
        self
    }

    /// Appends a line on which every word is quoted.
    pub fn command(&mut self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self {
        for word in words {
            self.0.push(b'\'');
            for &byte in word.as_ref().as_bytes() {
                match byte {
                    b'\'' => self.0.extend_from_slice(br"'\''"),
                    _ => self.0.push(byte),
                }
            }
            self.code("' ");
        }
        self.code("\n")
    }

    pub fn into_text(self) -> OsString {
        OsString::from_vec(self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_every_word() {
        let words: [&[u8]; 7] = [
            b"",
            b"a b",
            b"it's",
            b"\"$HOME\" `x`",
            b"1\n2\n",
            b"*,\\",
            b"\xff\x81",
        ];
        let mut script = Script::default();
        script
            .code(r"printf '%s\0' ")
            .command(words.map(OsStr::from_bytes));
        let output = Command::new("/bin/sh")
            .arg("-c")
            .arg(script.into_text())
            .output()
            .unwrap();
        assert_eq!(output.stdout, [words.join(&0), vec![0]].concat());
    }
}
