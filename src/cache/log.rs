//! Recent changes, in the order that watchers get them.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    Unresumable,
    frame::{Frame, FrameMeter},
};
use crate::api::{
    Malformed, Revision,
    event::EventType,
    noise::Noise,
    object::Object,
    render::{Detail, Renderer},
    schema::Schema,
    selector::Selector,
};

/// A position in the log. Unlike a revision it has no holes and no repeats.
pub type Sequence = u64;

/// Whatever the limit, a change must stay long enough to be sent.
const MIN_CHANGES: usize = 16;

/// Beyond this many gaps, no watch can start before the end of the oldest.
const MAX_GAPS: usize = 64;

#[derive(Debug)]
pub struct Change {
    pub revision: Revision,
    origin: ChangeOrigin,
    pub before: Option<Arc<Object>>,
    pub after: Option<Arc<Object>>,
    /// There is a frame for each detail and event type. Each is encoded once, for all feeds.
    frames: [[OnceLock<Box<Frame>>; 3]; 4],
    is_noise: OnceLock<bool>,
}

/// A bridged gap shows each difference in two halves, so that all deletions come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ChangeOrigin {
    Write,
    /// It yields only DELETED events, stamped with the revision at which the gap begins.
    GapRemoval,
    /// It yields only ADDED and MODIFIED events.
    GapUpdate,
}

/// An object on one side of a change, where it may not exist.
type MaybeObject = Option<Arc<Object>>;

impl Change {
    pub fn write(revision: Revision, before: MaybeObject, after: MaybeObject) -> Self {
        Self {
            revision,
            origin: ChangeOrigin::Write,
            before,
            after,
            frames: Default::default(),
            is_noise: OnceLock::new(),
        }
    }

    pub fn gap_removal(gap_start: Revision, before: Arc<Object>, after: MaybeObject) -> Self {
        Self { origin: ChangeOrigin::GapRemoval, ..Self::write(gap_start, Some(before), after) }
    }

    pub fn gap_update(before: MaybeObject, after: Arc<Object>) -> Self {
        Self { origin: ChangeOrigin::GapUpdate, ..Self::write(after.revision, before, Some(after)) }
    }

    /// Whether a watch from `revision` includes this change.
    pub fn follows(&self, revision: Revision) -> bool {
        self.revision > revision
            || (self.origin == ChangeOrigin::GapRemoval && self.revision == revision)
    }

    /// How the change looks through a selector.
    pub fn event_for(&self, selector: &Selector) -> Option<EventType> {
        let matches = |version: &MaybeObject| version.as_ref().is_some_and(|o| selector.matches(o));
        match (self.origin, matches(&self.before), matches(&self.after)) {
            (ChangeOrigin::Write | ChangeOrigin::GapRemoval, true, false) => {
                Some(EventType::Deleted)
            }
            (ChangeOrigin::Write | ChangeOrigin::GapUpdate, true, true) => {
                Some(EventType::Modified)
            }
            (ChangeOrigin::Write | ChangeOrigin::GapUpdate, false, true) => Some(EventType::Added),
            _ => None,
        }
    }

    /// Whether all that it changes is the resource's [`Noise`].
    pub fn is_noise(&self, schema: &Schema) -> bool {
        *self.is_noise.get_or_init(|| {
            let Some(noise) = Noise::of(&schema.resource) else { return false };
            let (Some(before), Some(after)) = (&self.before, &self.after) else { return false };
            noise.is_all_that_differs(schema.encoding, [before.item(), after.item()])
        })
    }

    /// Renders the frame, unless that has been done. The caller must not hold the cache.
    pub fn frame(
        &self,
        renderer: Renderer<'_>,
        event_type: EventType,
        meter: &FrameMeter,
    ) -> &Frame {
        self.frame_slot(renderer.detail, event_type).get_or_init(|| {
            let mut frame = Vec::new();
            self.write_event(&mut frame, renderer, event_type);
            Box::new(Frame::new(frame, meter))
        })
    }

    /// The size of a frame. Until somebody has rendered it, its object's size stands in.
    pub fn frame_len(&self, detail: Detail, event_type: EventType) -> usize {
        match self.frame_slot(detail, event_type).get() {
            Some(frame) => frame.plain.len(),
            None => self.object_in(event_type).map_or(0, |object| object.item().len()),
        }
    }

    pub fn write_event(&self, out: &mut Vec<u8>, renderer: Renderer<'_>, event_type: EventType) {
        if let Some(object) = self.object_in(event_type) {
            renderer.event(out, event_type, object, self.revision);
        }
    }

    /// An object that leaves a selection is shown as it last was inside it.
    fn object_in(&self, event_type: EventType) -> Option<&Object> {
        match event_type {
            EventType::Deleted => self.before.as_deref(),
            _ => self.after.as_deref(),
        }
    }

    fn frame_slot(&self, detail: Detail, event_type: EventType) -> &OnceLock<Box<Frame>> {
        let detail = 2 * detail.projection as usize + usize::from(detail.omits_managed_fields);
        &self.frames[detail][event_type as usize]
    }

    fn has_frames(&self) -> bool {
        self.frames.iter().flatten().any(|frame| frame.get().is_some())
    }

    fn without_frames(&self) -> Self {
        Self {
            origin: self.origin,
            is_noise: self.is_noise.clone(),
            ..Self::write(self.revision, self.before.clone(), self.after.clone())
        }
    }

    /// A change weighs its old version, which only history keeps alive, and one frame.
    fn weight(&self) -> usize {
        let old_version = self.before.as_ref().map_or(0, |before| before.weight());
        let frame = self.after.as_ref().map_or(old_version, |after| after.weight());
        size_of::<Self>() + old_version + frame
    }
}

#[derive(Debug)]
pub struct ChangeLog {
    /// A watcher keeps a reference to a change while it renders it.
    changes: VecDeque<Arc<Change>>,
    start: Sequence,
    /// The lowest revision that a watch can start from.
    floor: Revision,
    gaps: VecDeque<Range<Revision>>,
    weight: usize,
    limit: usize,
    /// The weight of all that was ever pushed. It wraps around.
    logged: usize,
    pub frames: FrameMeter,
}

impl ChangeLog {
    pub fn new(floor: Revision, limit: usize) -> Self {
        Self {
            changes: VecDeque::new(),
            start: 0,
            floor,
            gaps: VecDeque::new(),
            weight: 0,
            limit,
            logged: 0,
            frames: FrameMeter::default(),
        }
    }

    /// The same log, with each object put through `convert`.
    pub fn converted(
        &self,
        convert: impl Fn(&Arc<Object>) -> Result<Arc<Object>, Malformed>,
    ) -> Result<Self, Malformed> {
        let converted = |object: &MaybeObject| object.as_ref().map(&convert).transpose();
        let mut log = Self {
            changes: VecDeque::new(),
            gaps: self.gaps.clone(),
            weight: 0,
            frames: FrameMeter::default(),
            ..*self
        };
        for change in &self.changes {
            let before = converted(&change.before)?;
            let after = converted(&change.after)?;
            let copy = Change::write(change.revision, before, after);
            log.push(Change { origin: change.origin, ..copy });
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

    /// Its weight, or 0 if it is as short as it can be.
    pub fn trimmable_weight(&self) -> usize {
        if self.changes.len() > MIN_CHANGES { self.weight } else { 0 }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn logged(&self) -> usize {
        self.logged
    }

    pub fn get(&self, at: Sequence) -> Option<&Arc<Change>> {
        self.changes.get(at.checked_sub(self.start)? as usize)
    }

    pub fn since(&self, from: Sequence) -> impl ExactSizeIterator<Item = &Arc<Change>> {
        let skipped = from.saturating_sub(self.start) as usize;
        self.changes.range(skipped.min(self.changes.len())..)
    }

    /// The first change that a watch from `revision` includes.
    pub fn resume_point(&self, revision: Revision) -> Result<Sequence, Unresumable> {
        if let Some(gap) = self.gaps.iter().find(|gap| is_inside(gap, revision)) {
            return Err(Unresumable { oldest: gap.end });
        }
        if revision < self.floor {
            return Err(Unresumable { oldest: self.floor });
        }
        let earlier = self.changes.partition_point(|change| !change.follows(revision));
        Ok(self.start + earlier as Sequence)
    }

    pub fn push(&mut self, change: Change) {
        self.weight += change.weight();
        self.logged = self.logged.wrapping_add(change.weight());
        self.changes.push_back(Arc::new(change));
        self.trim_to(self.limit);
    }

    pub fn add_gap(&mut self, gap: Range<Revision>) {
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
        // It goes well below the limit, so that this seldom runs.
        let target = room / 4 * 3;
        let old_changes = self.changes.len().saturating_sub(MIN_CHANGES);
        for change in self.changes.range_mut(..old_changes) {
            if self.frames.bytes() <= target {
                break;
            }
            // A watcher may be reading these frames. They are freed when it has done so.
            if change.has_frames() {
                *change = Arc::new(change.without_frames());
            }
        }
    }

    pub fn trim_to(&mut self, bytes: usize) {
        while self.trimmable_weight() > bytes {
            let Some(change) = self.changes.pop_front() else { break };
            self.weight -= change.weight();
            self.start += 1;
            // A gap's removal is part of a watch from its own revision, so that revision is lost too.
            let is_own_revision_lost = change.follows(change.revision);
            let floor = change.revision + Revision::from(is_own_revision_lost);
            self.floor = self.floor.max(floor);
        }
    }
}

/// We know the state at both ends of a gap, and none between.
pub fn is_inside(gap: &Range<Revision>, revision: Revision) -> bool {
    gap.start < revision && revision < gap.end
}
