//! Which times the logs cover. The model's clock stands still in a gap between them.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

/// No cluster is silent for this long.
const GAP: Duration = Duration::from_secs(120);

/// At how many moments the logs that cover them are counted.
const SAMPLES: u32 = 1000;

pub struct Coverage {
    /// The model counts in instants, and this one stands for the first event.
    start: Instant,
    /// The first and the last moment of the stretch since the last gap.
    stretch: RangeInclusive<Timestamp>,
    earlier_stretches: Duration,
    longest_stretch: Duration,
    gaps: Duration,
    /// When each log had events that no other had before it, in covered time.
    spans: BTreeMap<usize, Vec<RangeInclusive<Duration>>>,
}

impl Coverage {
    pub fn new(first: Timestamp) -> Self {
        Self {
            start: Instant::now(),
            stretch: first..=first,
            earlier_stretches: Duration::ZERO,
            longest_stretch: Duration::ZERO,
            gaps: Duration::ZERO,
            spans: BTreeMap::new(),
        }
    }

    /// Moves on to an event. Returns whether a gap lies before it.
    pub fn advance(&mut self, at: Timestamp) -> bool {
        let silence = between(*self.stretch.end(), at);
        if silence > GAP {
            self.earlier_stretches = self.covered();
            self.gaps += silence;
            self.stretch = at..=at;
            return true;
        }
        self.stretch = *self.stretch.start()..=at.max(*self.stretch.end());
        self.longest_stretch = self.longest_stretch.max(self.this_stretch());
        false
    }

    pub fn note_event_of(&mut self, log: usize) {
        let now = self.covered();
        let spans = self.spans.entry(log).or_default();
        match spans.last_mut() {
            Some(span) if now - *span.end() <= GAP => *span = *span.start()..=now,
            _ => spans.push(now..=now),
        }
    }

    /// A time from before this stretch counts as its start.
    pub fn instant(&self, at: Timestamp) -> Instant {
        self.start + self.earlier_stretches + between(*self.stretch.start(), at)
    }

    pub fn now(&self) -> Instant {
        self.start + self.covered()
    }

    pub fn covered(&self) -> Duration {
        self.earlier_stretches + self.this_stretch()
    }

    pub fn this_stretch(&self) -> Duration {
        between(*self.stretch.start(), *self.stretch.end())
    }

    pub fn longest_stretch(&self) -> Duration {
        self.longest_stretch
    }

    pub fn gaps(&self) -> Duration {
        self.gaps
    }

    /// The share of the covered time that fewer logs cover than some other time. One apiserver's
    /// rotated files follow each other, so they count as one.
    pub fn partly_covered_share(&self) -> f64 {
        let logs_at = |sample: u32| {
            let moment = self.covered().mul_f64((f64::from(sample) + 0.5) / f64::from(SAMPLES));
            self.spans.values().flatten().filter(|span| span.contains(&moment)).count()
        };
        let mut counts = Vec::from_iter((0..SAMPLES).map(logs_at));
        counts.sort_unstable();
        // Rotated files may overlap for a moment.
        let most = counts[counts.len() * 99 / 100];
        let by_count = counts.partition_point(|count| *count < most) as f64 / f64::from(SAMPLES);
        by_count.max(self.largest_holes().div_duration_f64(self.covered()))
    }

    /// The most time for which one log was silent between its own events, while others went on.
    fn largest_holes(&self) -> Duration {
        let holes = |spans: &Vec<RangeInclusive<Duration>>| {
            spans.windows(2).map(|pair| *pair[1].start() - *pair[0].end()).sum()
        };
        self.spans.values().map(holes).max().unwrap_or_default()
    }
}

/// The time from `start` to `end`, or zero if `end` is the earlier one.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}
