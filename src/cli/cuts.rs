//! The accounts whose lists the replicas hold back, for the terminal.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::table::harmless;

/// As one replica reports it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cut {
    user: String,
    places: usize,
    queued: usize,
    dry_run: bool,
    resource: String,
    reason: String,
    explanation: String,
    remedy: Option<String>,
}

/// Two lines for each account.
pub fn describe(cuts: &[Cut]) -> String {
    let mut by_user = BTreeMap::<&str, (&Cut, usize)>::new();
    for cut in cuts {
        by_user.entry(&cut.user).or_insert((cut, 0)).1 += cut.places;
    }
    let mut out = String::new();
    for (Cut { user, dry_run, resource, explanation, remedy, .. }, places) in by_user.into_values()
    {
        let verb = if *dry_run { "would be" } else { "is" };
        let cure = match remedy {
            Some(remedy) => format!("To absorb them, {remedy}."),
            None => "No setting would absorb them.".into(),
        };
        for line in [
            format!("The apiserver is overloaded, so {user} {verb} cut to {places} lists at once."),
            format!("  It lists {resource}, and {explanation}. {cure}"),
        ] {
            out += &harmless(&line);
            out.push('\n');
        }
    }
    out
}
