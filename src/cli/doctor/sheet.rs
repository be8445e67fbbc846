//! Printing findings as they come.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::{Result, ensure};

use crate::{cli::table::harmless, enroll::survey::findings::Finding};

#[derive(Default)]
pub struct Sheet {
    failures: usize,
}

impl Sheet {
    pub fn pass(&self, what: impl Display) {
        print_line(format_args!("ok    {}", harmless(&what.to_string())));
    }

    pub fn warn(&self, what: impl Display, remedy: impl Display) {
        print_with_remedy("warn", what, remedy);
    }

    pub fn fail(&mut self, what: impl Display, remedy: impl Display) {
        self.failures += 1;
        print_with_remedy("FAIL", what, remedy);
    }

    pub fn add(&mut self, findings: &[Finding]) {
        for finding in findings {
            match finding {
                Finding::Pass { what } => self.pass(what),
                Finding::Warning { what, remedy } => self.warn(what, remedy),
                Finding::Failure { what, remedy } => self.fail(what, remedy),
            }
        }
    }

    pub fn failures(&self) -> usize {
        self.failures
    }

    pub fn conclude(self) -> Result<()> {
        ensure!(self.failures == 0, "{} of the checks failed", self.failures);
        Ok(())
    }
}

fn print_with_remedy(level: &str, what: impl Display, remedy: impl Display) {
    print_line(format_args!("{level}  {}", harmless(&what.to_string())));
    print_line(format_args!("      -> {}", harmless(&remedy.to_string())));
}

/// `println!` would panic once a reader such as `head` has gone. The exit status still gives the verdict.
pub fn print_line(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
