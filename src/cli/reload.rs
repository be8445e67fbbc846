//! Applying a changed config file to a running proxy.

use anyhow::{Result, bail};
use tokio::signal::unix::Signal;
use tracing::{Level, error, info, warn};

use super::{Command, flags::Flags};
use crate::{
    admin::Parts,
    file_follower::{FileFollower, FileNews},
};

/// The flags that need no restart. Nor do `rules` and `user-limits`.
const LIVE_FLAGS: [&str; 5] =
    ["log-level", "client-qps", "client-burst", "max-client-watches", "max-client-connections"];

/// Reads the file on each SIGHUP, and whenever it has changed.
pub async fn follow(
    started: Flags,
    mut hangups: Signal,
    set_log_level: impl Fn(Level),
    parts: Parts,
) {
    // A pipe can be read only once.
    let Some(path) = started.config.clone().filter(|path| path.is_file()) else { return };
    let mut follower = FileFollower::new(started.upstream.reload_interval, {
        let path = path.clone();
        move |files_read| {
            files_read.add(&path);
            read_flags()
        }
    });
    let mut was_empty = started.file_is_empty;
    // The file may have changed since the start, so the first look always reads it.
    let mut is_first_look = true;
    loop {
        let is_asked = follower.until_due(hangups.recv()).await;
        if is_asked {
            follower.forget();
        }
        match follower.look().await {
            // A program that rewrites a file empties it first. That must not lift every rule.
            FileNews::Loaded(flags) if flags.file_is_empty && !was_empty => {
                let path = path.display();
                note_broken(
                    format!("{path} is empty; to remove every setting, write `{{}}`"),
                    &parts,
                );
            }
            FileNews::Loaded(flags)
                if is_first_look && !is_asked && flags.has_the_settings_of(&started) => {}
            FileNews::Loaded(flags) => {
                was_empty = flags.file_is_empty;
                set_log_level(flags.log.log_level);
                apply(&flags, &started, &parts);
            }
            FileNews::Broken(problem) => note_broken(problem, &parts),
            FileNews::Nothing => {}
        }
        is_first_look = false;
    }
}

/// Reads the command line again too, since a flag or a variable beats the file.
fn read_flags() -> Result<Flags> {
    let Command::Serve(args) = super::parse()?.command else { bail!("only `serve` reloads") };
    args.flags.settings()?;
    Ok(args.flags)
}

fn note_broken(problem: String, parts: &Parts) {
    error!(?problem, "the config file is broken, so the settings stay as they were");
    parts.config.note_broken(problem);
}

fn apply(flags: &Flags, started: &Flags, parts: &Parts) {
    parts.rules.replace(flags.rules.clone());
    if !started.observe {
        parts.clients.reconfigure(flags.limit_settings());
    }
    info!(rules = flags.rules.len(), "reloaded the config file");
    let mut waiting = Vec::new();
    for (key, words) in &flags.words {
        let has_changed = started.words.get(key) != Some(words);
        if has_changed && !LIVE_FLAGS.contains(&key.as_str()) {
            waiting.push(key.clone());
        }
    }
    if !waiting.is_empty() {
        warn!(keys = waiting.join(", "), "these keys have changed, and need a restart");
    }
    parts.config.note_applied(waiting);
}

impl Flags {
    fn has_the_settings_of(&self, other: &Self) -> bool {
        self.words == other.words
            && self.rules == other.rules
            && self.user_limits == other.user_limits
    }
}
