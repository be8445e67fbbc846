//! Applying a changed config file to a running proxy.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use tokio::{signal::unix::Signal, time::sleep};
use tracing::{Level, error, info, warn};

use super::{Command, flags::Flags};
use crate::{
    admin::Parts,
    tls::files::{self, FileDigests},
};

/// The flags that need no restart. Nor do `rules` and `user-limits`.
const LIVE_FLAGS: [&str; 5] =
    ["log-level", "client-qps", "client-burst", "max-client-watches", "max-client-connections"];

/// Reads the file on each SIGHUP, and whenever it has changed. It never ends.
pub async fn follow(
    started: Flags,
    mut hangups: Signal,
    set_log_level: impl Fn(Level),
    parts: Parts,
) {
    // The file may have changed since the start, so the first look always reads it.
    let mut last_read = None::<FileDigests>;
    let is_a_file = started.config.as_ref().is_some_and(|path| path.is_file());
    let mut was_empty = started.file_is_empty;
    loop {
        let is_asked = tokio::select! {
            _ = hangups.recv() => true,
            () = sleep(started.upstream.reload_interval) => false,
        };
        // A pipe can be read only once.
        let Some(path) = started.config.clone().filter(|_| is_a_file) else { continue };
        let is_first_look = last_read.is_none() && !is_asked;
        let known = last_read.clone().filter(|_| !is_asked);
        let look = move || {
            Ok((!known.is_some_and(|known| known.is_current())).then(|| read(&path, was_empty)))
        };
        let Ok(Some((digests, flags))) = files::off_thread(look).await else { continue };
        last_read = Some(digests);
        match flags {
            Ok(flags) if is_first_look && flags.has_the_settings_of(&started) => {}
            Ok(flags) => {
                was_empty = flags.file_is_empty;
                set_log_level(flags.log.log_level);
                apply(&flags, &started, &parts);
            }
            Err(error) => {
                let problem = format!("{error:#}");
                error!(?problem, "the config file is broken, so the settings stay as they were");
                parts.config.note_broken(problem);
            }
        }
    }
}

/// Reads the command line again too, since a flag or a variable beats the file.
fn read(path: &Path, was_empty: bool) -> (FileDigests, Result<Flags>) {
    let mut digests = FileDigests::default();
    digests.add(path);
    let flags = || {
        let Command::Serve(args) = super::parse()?.command else { bail!("only `serve` reloads") };
        // A program that rewrites a file empties it first. That must not lift every rule.
        ensure!(
            was_empty || !args.flags.file_is_empty,
            "{} is empty; to remove every setting, write `{{}}`",
            path.display()
        );
        args.flags.settings().map(|_| args.flags)
    };
    (digests, flags())
}

fn apply(flags: &Flags, started: &Flags, parts: &Parts) {
    parts.rules.replace(flags.rules.clone());
    if !started.observe {
        parts.clients.reconfigure(flags.limit_settings());
    }
    info!(rules = flags.rules.len(), "reloaded the config file");
    let changed = flags.words.iter().filter(|(key, words)| started.words.get(*key) != Some(words));
    let waiting = Vec::from_iter(
        changed.map(|(key, _)| key.clone()).filter(|key| !LIVE_FLAGS.contains(&&**key)),
    );
    if !waiting.is_empty() {
        warn!(keys = waiting.join(", "), "these keys have changed, and need a restart");
    }
    parts.config.note_applied(waiting);
}

impl Flags {
    fn has_the_settings_of(&self, other: &Self) -> bool {
        (&self.words, &self.rules, &self.user_limits)
            == (&other.words, &other.rules, &other.user_limits)
    }
}
