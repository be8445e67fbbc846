//! Recent changes, in the order that watchers get them.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    Unresumable,
    frame::{Frame, Meter},
};
use crate::api::{
    Malformed, Revision, event::EventType, noise::Noise, object::Object, render::Renderer,
    schema::Schema, selector::Selector,
};

/// A position in the log. Unlike a revision it has no holes and no repeats.
pub type Sequence = u64;

/// Whatever the limit, a change must stay long enough to be sent.
const MIN_CHANGES: usize = 16;

#[derive(Debug)]
pub struct Change {
    pub revision: Revision,
    step: Step,
    pub before: Option<Arc<Object>>,
    pub after: Option<Arc<Object>>,
    /// By detail and event type: each is encoded once, for every feed that needs it.
    frames: [[OnceLock<Box<Frame>>; 3]; 4],
    is_noise: OnceLock<bool>,
}

/// A bridged gap shows each difference in two halves, so that all deletions come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Write,
    /// Only its DELETED events, stamped with the revision at which the gap begins.
    GapRemoval,
    /// Only its ADDED and MODIFIED events.
    GapUpdate,
}

type Version = Option<Arc<Object>>;

impl Change {
    pub fn write(revision: Revision, before: Version, after: Version) -> Self {
        Self {
            revision,
            step: Step::Write,
            before,
            after,
            frames: Default::default(),
            is_noise: OnceLock::new(),
        }
    }

    pub fn gap_removal(gap_start: Revision, before: Arc<Object>, after: Version) -> Self {
        Self { step: Step::GapRemoval, ..Self::write(gap_start, Some(before), after) }
    }

    pub fn gap_update(before: Version, after: Arc<Object>) -> Self {
        Self { step: Step::GapUpdate, ..Self::write(after.revision, before, Some(after)) }
    }

    /// Whether a watch from `revision` includes this change.
    pub fn follows(&self, revision: Revision) -> bool {
        self.revision > revision || (self.step == Step::GapRemoval && self.revision == revision)
    }

    /// How the change looks through a selector.
    pub fn event_for(&self, selector: &Selector) -> Option<EventType> {
        let matches = |version: &Version| version.as_ref().is_some_and(|o| selector.matches(o));
        match (self.step, matches(&self.before), matches(&self.after)) {
            (Step::Write | Step::GapRemoval, true, false) => Some(EventType::Deleted),
            (Step::Write | Step::GapUpdate, true, true) => Some(EventType::Modified),
            (Step::Write | Step::GapUpdate, false, true) => Some(EventType::Added),
            _ => None,
        }
    }

    /// Whether all that it changes is the resource's [`Noise`].
    pub fn is_noise(&self, schema: &Schema) -> bool {
        *self.is_noise.get_or_init(|| {
            match (Noise::of(&schema.resource), &self.before, &self.after) {
                (Some(noise), Some(before), Some(after)) => {
                    noise.is_all_that_differs(schema.encoding, [before.item(), after.item()])
                }
                _ => false,
            }
        })
    }

    pub fn frame(&self, renderer: Renderer<'_>, event_type: EventType, meter: &Meter) -> &Frame {
        let detail = 2 * renderer.detail.projection as usize
            + usize::from(renderer.detail.omits_managed_fields);
        self.frames[detail][event_type as usize].get_or_init(|| {
            let mut frame = Vec::new();
            self.write_event(&mut frame, renderer, event_type);
            Box::new(Frame::new(frame, meter))
        })
    }

    pub fn write_event(&self, out: &mut Vec<u8>, renderer: Renderer<'_>, event_type: EventType) {
        // An object that leaves a selection is shown as it last was inside it.
        let object = if event_type == EventType::Deleted { &self.before } else { &self.after };
        if let Some(object) = object {
            renderer.event(out, event_type, object, self.revision);
        }
    }

    /// The old version, which only history keeps alive, and one frame.
    fn weight(&self) -> usize {
        let before = self.before.as_ref().map_or(0, |before| before.weight());
        size_of::<Self>() + before + self.after.as_ref().map_or(before, |after| after.weight())
    }
}

#[derive(Debug)]
pub struct Log {
    changes: VecDeque<Change>,
    start: Sequence,
    /// The lowest revision that a watch can start from.
    floor: Revision,
    gaps: VecDeque<Range<Revision>>,
    weight: usize,
    limit: usize,
    /// The weight of all that was ever pushed. It wraps around.
    logged: usize,
    pub frames: Meter,
}

impl Log {
    pub fn new(floor: Revision, limit: usize) -> Self {
        Self {
            changes: VecDeque::new(),
            start: 0,
            floor,
            gaps: VecDeque::new(),
            weight: 0,
            limit,
            logged: 0,
            frames: Meter::default(),
        }
    }

    /// The same log, with each object put through `convert`.
    pub fn converted(
        &self,
        convert: impl Fn(&Arc<Object>) -> Result<Arc<Object>, Malformed>,
    ) -> Result<Self, Malformed> {
        let version = |version: &Version| version.as_ref().map(&convert).transpose();
        let gaps = self.gaps.clone();
        let changes = VecDeque::new();
        let mut log = Self { changes, gaps, weight: 0, frames: Meter::default(), ..*self };
        for Change { revision, step, before, after, .. } in &self.changes {
            log.push(Change {
                step: *step,
                ..Change::write(*revision, version(before)?, version(after)?)
            });
        }
        Ok(log)
    }

    pub fn start(&self) -> Sequence {
        self.start
    }

    pub fn end(&self) -> Sequence {
        self.start + self.changes.len() as Sequence
    }

    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The same, or 0 if it is as short as it can be.
    pub fn trimmable_weight(&self) -> usize {
        if self.changes.len() > MIN_CHANGES { self.weight } else { 0 }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn logged(&self) -> usize {
        self.logged
    }

    pub fn get(&self, at: Sequence) -> Option<&Change> {
        self.changes.get(at.checked_sub(self.start)? as usize)
    }

    pub fn since(
        &self,
        from: Sequence,
    ) -> impl DoubleEndedIterator<Item = (Sequence, &Change)> + ExactSizeIterator + Clone {
        let skipped = (from.saturating_sub(self.start) as usize).min(self.changes.len());
        let first = self.start + skipped as Sequence;
        self.changes
            .range(skipped..)
            .enumerate()
            .map(move |(i, change)| (first + i as Sequence, change))
    }

    /// The first change that a watch from `revision` includes.
    pub fn resume_point(&self, revision: Revision) -> Result<Sequence, Unresumable> {
        if let Some(gap) = self.gaps.iter().find(|gap| is_inside(gap, revision)) {
            return Err(Unresumable { oldest: gap.end });
        }
        if revision < self.floor {
            return Err(Unresumable { oldest: self.floor });
        }
        Ok(self.start
            + self.changes.partition_point(|change| !change.follows(revision)) as Sequence)
    }

    pub fn push(&mut self, change: Change) {
        self.weight += change.weight();
        self.logged = self.logged.wrapping_add(change.weight());
        self.changes.push_back(change);
        self.trim_to(self.limit);
    }

    pub fn add_gap(&mut self, gap: Range<Revision>) {
        const MAX_GAPS: usize = 64;
        self.gaps.push_back(gap);
        if self.gaps.len() > MAX_GAPS
            && let Some(forgotten) = self.gaps.pop_front()
        {
            self.floor = self.floor.max(forgotten.end);
        }
    }

    /// A change weighs one frame, but watchers may ask for it in many forms. So frames are only a cache,
    /// within that much room, and the oldest are made again if anyone needs them.
    pub fn forget_excess_frames(&mut self) {
        let room = self.weight / 2;
        if self.frames.bytes() <= room {
            return;
        }
        for change in self.changes.iter_mut().rev().skip(MIN_CHANGES).rev() {
            // Well below the limit, so that this seldom runs.
            if self.frames.bytes() <= room / 4 * 3 {
                break;
            }
            change.frames = Default::default();
        }
    }

    pub fn trim_to(&mut self, bytes: usize) {
        while self.trimmable_weight() > bytes {
            let Some(change) = self.changes.pop_front() else { break };
            self.weight -= change.weight();
            self.start += 1;
            self.floor =
                self.floor.max(change.revision + Revision::from(change.follows(change.revision)));
        }
    }
}

/// We know the state at both ends of a gap, and none between.
pub fn is_inside(gap: &Range<Revision>, revision: Revision) -> bool {
    gap.start < revision && revision < gap.end
}
