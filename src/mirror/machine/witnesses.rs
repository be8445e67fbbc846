//! When to open a witness: a second, short watch whose bookmark shows that the mirror has missed nothing.
//!
//! A quiet resource's own watch gets a bookmark only once a minute. But the apiserver also sends one
//! 2 s before a watch's timeout, on a tick of about a second. So a watch of 3 s gets a bookmark at
//! the next tick or the one after, and a watch that is opened at a bookmark gets one at the next.
//! The bookmark carries the revision to which probes have moved the apiserver's watch cache. On
//! 1.30 they do not move it, and a witness shows nothing.

use std::time::Duration;

use tokio::time::Instant;

use super::messages::WitnessPlan;
use crate::{api::Revision, retry::Backoff};

pub const WITNESS_LIFETIME: Duration = Duration::from_secs(3);

/// While readers come this close together, each witness opens at the bookmark of the one before. A reader
/// then waits for one tick of the apiserver, never for two.
const STEADY_GAP: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Witnesses {
    current: Option<OpenWitness>,
    /// Where the last one on this link started.
    started_after: Option<Revision>,
    last_one_worked: bool,
    /// After a failure, none is opened until then.
    paused_until: Option<Instant>,
    pauses: Backoff,
    last_wanted: Option<Instant>,
    steady_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct OpenWitness {
    target: Revision,
    /// It has seen a bookmark, which counts only once the mirror has the changes before it.
    bookmark: Option<SeenBookmark>,
}

#[derive(Clone, Copy, Debug)]
struct SeenBookmark {
    revision: Revision,
    last_change: Revision,
    expires_at: Instant,
}

impl Witnesses {
    pub fn new(seed: u64) -> Self {
        Self {
            current: None,
            started_after: None,
            last_one_worked: false,
            paused_until: None,
            pauses: Backoff::with_seed(Duration::from_secs(2), Duration::from_secs(64), seed),
            last_wanted: None,
            steady_until: None,
        }
    }

    /// Whether one is worth waiting for.
    pub fn are_usable(&self, now: Instant) -> bool {
        self.paused_until <= Some(now)
    }

    pub fn is_open(&self) -> bool {
        self.current.is_some()
    }

    /// When the mirror has had enough time to catch up with the bookmark that was seen.
    pub fn deadline(&self) -> Option<Instant> {
        Some(self.current?.bookmark?.expires_at)
    }

    pub fn note_wanted(&mut self, now: Instant) {
        if self.last_wanted.is_some_and(|last| now < last + STEADY_GAP) {
            self.steady_until = Some(now + STEADY_GAP);
        }
        self.last_wanted = Some(now);
    }

    pub fn are_wanted_steadily(&self, now: Instant) -> bool {
        Some(now) < self.steady_until
    }

    /// `revision` is the mirror's.
    pub fn open(&mut self, revision: Revision, target: Revision) -> WitnessPlan {
        // A watch gets no bookmark at its own start, so later ones start just below the mirror.
        // The first cannot, because the apiserver's history may begin exactly there.
        let after = match self.started_after {
            Some(earlier) => earlier.max(revision.saturating_sub(1)),
            None => revision,
        };
        self.started_after = Some(after);
        self.current = Some(OpenWitness { target, bookmark: None });
        WitnessPlan { after, target, checks_watch_cache: !self.last_one_worked }
    }

    pub fn note_bookmark(&mut self, revision: Revision, last_change: Revision, now: Instant) {
        if let Some(current) = &mut self.current {
            let expires_at = now + WITNESS_LIFETIME;
            current.bookmark = Some(SeenBookmark { revision, last_change, expires_at });
        }
    }

    /// The revision that the witness vouches for, if a mirror at `revision` has every change that it saw.
    pub fn take_bookmark(&mut self, revision: Revision) -> Option<Revision> {
        let bookmark = self.current?.bookmark?;
        if revision < bookmark.last_change {
            return None;
        }
        self.current = None;
        self.last_one_worked = true;
        self.pauses.reset();
        Some(bookmark.revision)
    }

    /// The witness has shown nothing. That is a failure only if the mirror, at `revision`, still needs it.
    pub fn close_in_vain(&mut self, revision: Revision, now: Instant) {
        let Some(current) = self.current.take() else { return };
        if revision < current.target {
            self.last_one_worked = false;
            self.paused_until = Some(now + self.pauses.next_pause());
        }
    }

    /// Forgets what was learned about one apiserver.
    pub fn start_afresh(&mut self) {
        self.current = None;
        self.started_after = None;
        self.last_one_worked = false;
        self.paused_until = None;
        self.pauses.reset();
    }
}
