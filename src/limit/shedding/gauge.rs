//! Whether the apiserver is overloaded, by how long it takes over a small request. No I/O and no clock.

use std::time::Duration;

use tokio::time::Instant;

/// A probe is slow if it takes twice its usual time, and this much more.
const TOLERANCE: Duration = Duration::from_millis(50);

/// A probe waits no longer, and then counts as having taken this long.
pub const MAX_DELAY: Duration = Duration::from_secs(5);

/// No distance explains more. So a replica that starts amid an overload does not take that for usual.
const MAX_USUAL: Duration = Duration::from_millis(500);

/// The usual delay falls at once. It rises only so fast, as after the apiserver has moved further away.
const USUAL_DOUBLES_IN: Duration = Duration::from_secs(300);

/// How much of the peak is left after a probe with a shorter delay.
const PEAK_DECAY: f64 = 0.8;

/// An overload from elsewhere is over once the delay has been usual for this long.
const EXCUSE_ENDS_AFTER: Duration = Duration::from_secs(10);

/// An account of ours may have taken the cause's place meanwhile, so an excuse also runs out. Each one
/// that is needed again lasts twice as long.
const FIRST_EXCUSE: Duration = Duration::from_secs(60);
const LONGEST_EXCUSE: Duration = Duration::from_secs(960);

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// `None` if it could not be sent. That counts as quick: when in doubt, we hold nothing back.
    pub delay: Option<Duration>,
    pub since_the_last: Duration,
    pub now: Instant,
}

/// What the latest probes say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pressure {
    None,
    /// One slow probe may be a pause for garbage collection.
    Possible,
    Certain,
}

#[derive(Debug)]
pub struct Gauge {
    usual: Duration,
    latest: Duration,
    pressure: Pressure,
    /// The longest of the last few delays. Probes that time out in a row add up, since a request may
    /// have been waiting through them all.
    peak: Duration,
    excuse: Option<Excuse>,
}

/// A delay that our cuts did not cure. While it lasts, it counts as usual.
#[derive(Clone, Copy, Debug)]
struct Excuse {
    delay: Duration,
    needed_at: Instant,
    given_at: Instant,
    lasts: Duration,
}

impl Gauge {
    pub fn new() -> Self {
        Self {
            usual: MAX_USUAL,
            latest: Duration::ZERO,
            pressure: Pressure::None,
            peak: Duration::ZERO,
            excuse: None,
        }
    }

    /// `is_loaded` says that our own lists may have added to the delay.
    pub fn handle_probe(&mut self, probe: Probe, is_loaded: bool) {
        let Probe { delay, since_the_last, now } = probe;
        if let Some(delay) = delay {
            self.follow_the_usual(delay, is_loaded, since_the_last);
        }
        self.latest = delay.unwrap_or_default();
        self.peak = if self.latest >= MAX_DELAY {
            self.latest.max(self.peak + since_the_last.min(MAX_DELAY))
        } else {
            self.latest.max(self.peak.mul_f64(PEAK_DECAY))
        };
        self.follow_the_excuse(now);

        let excuse = self.excuse.filter(|excuse| now < excuse.given_at + excuse.lasts);
        let expected = excuse.map_or(self.usual, |excuse| excuse.delay);
        let is_slow = is_slow(self.latest, expected);
        self.pressure = match self.pressure {
            _ if !is_slow => Pressure::None,
            Pressure::None => Pressure::Possible,
            Pressure::Possible | Pressure::Certain => Pressure::Certain,
        };
    }

    pub fn pressure(&self) -> Pressure {
        self.pressure
    }

    pub fn latest(&self) -> Duration {
        self.latest
    }

    pub fn peak(&self) -> Duration {
        self.peak
    }

    /// Whether the latest probe was quick, and needed no excuse for that.
    pub fn is_all_well(&self) -> bool {
        !is_slow(self.latest, self.usual)
    }

    /// It will take two more slow probes to be certain again.
    pub fn forget_the_pressure(&mut self) {
        self.pressure = Pressure::None;
    }

    /// The cause of the present delay is elsewhere. Only a delay well beyond it is ours to cure.
    pub fn excuse(&mut self, now: Instant) {
        let lasts = self.excuse.map_or(FIRST_EXCUSE, |last| LONGEST_EXCUSE.min(2 * last.lasts));
        self.excuse = Some(Excuse { delay: self.peak, needed_at: now, given_at: now, lasts });
    }

    /// If it rose under our own load, each cut would let the next one allow more.
    fn follow_the_usual(&mut self, delay: Duration, is_loaded: bool, since_the_last: Duration) {
        let growth = if is_loaded {
            0.0
        } else {
            since_the_last.div_duration_f64(USUAL_DOUBLES_IN).min(1.0)
        };
        self.usual = self.usual.mul_f64(1.0 + growth).min(delay).min(MAX_USUAL);
    }

    fn follow_the_excuse(&mut self, now: Instant) {
        let Some(excuse) = &mut self.excuse else { return };
        if is_slow(self.latest, self.usual) {
            excuse.needed_at = now;
        } else if now - excuse.needed_at >= EXCUSE_ENDS_AFTER {
            self.excuse = None;
        }
    }
}

fn is_slow(delay: Duration, expected: Duration) -> bool {
    delay > 2 * expected + TOLERANCE
}
