//! Watches that are compressed, and that leave out fields or updates.

use std::io::Write as _;

use flate2::write::GzDecoder;

use super::*;
use crate::{
    api::render::Renderer,
    cache::{Interest, gzip::Piece},
};

/// One watcher in gzip, and its twin that takes the same events plain.
struct GzipWatcher {
    ids: [WatcherId; 2],
    selection: Selection,
    detail: Detail,
    skips: bool,
    gzip: gzip::Stream,
    inflater: GzDecoder<Vec<u8>>,
    /// What the twin has been sent, and this one has not.
    plain: Vec<u8>,
    /// The revision of its last event.
    at: Revision,
    /// One in so many turns is its own.
    slowness: u8,
    /// Events that it has taken, and encodes only after more writes and the turns of others.
    taken: Option<Delivery>,
}

#[derive(Debug, Default)]
struct StepTotals {
    in_step: usize,
    out_of_step: usize,
    back_in_step: usize,
    skipped_sent: usize,
}

impl GzipWatcher {
    fn inflate(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.inflater.write_all(bytes).and_then(|()| self.inflater.flush()).unwrap();
        std::mem::take(self.inflater.get_mut())
    }

    /// The writes that it has yet to get, and whether each is one that it skips.
    fn owed<'a>(&self, etcd: &'a Etcd) -> impl Iterator<Item = (EventType, Pod, bool)> + use<'a> {
        let selection = self.selection;
        let skips = self.skips;
        let omits = self.detail.omits_managed_fields;
        let later =
            &etcd.history[etcd.history.partition_point(|write| write.revision <= self.at)..];
        later.iter().filter_map(move |write| {
            let quiet = |pod: &Option<Pod>| {
                pod.clone().map(|pod| Pod { revision: 0, managers: Vec::new(), restarts: 0, ..pod })
            };
            let (event_type, mut pod) = write.event(selection)?;
            pod.managers.retain(|_| !omits);
            Some((event_type, pod, skips && quiet(&write.before) == quiet(&write.after)))
        })
    }

    /// Returns whether it got any events.
    fn take_turn(&mut self, cache: &mut Cache, etcd: &Etcd, totals: &mut StepTotals) -> bool {
        let was_in_step = self.gzip.last_block.is_some();
        let gzip = Some(&mut self.gzip);
        let polled = match self.taken.take() {
            Some(delivery) => Polled::Events(cache.send(self.ids[0], delivery, gzip)),
            None => cache.poll_and_encode(self.ids[0], Waker::noop(), gzip),
        };
        let Polled::Events(chunk) = polled else {
            assert!(self.owed(etcd).all(|(.., is_skipped)| is_skipped));
            return false;
        };
        match (was_in_step, self.gzip.last_block.is_some()) {
            (true, true) => totals.in_step += 1,
            (false, true) => totals.back_in_step += 1,
            (_, false) => totals.out_of_step += 1,
        }
        let events = self.inflate(&chunk);
        while let Polled::Events(chunk) = cache.poll_and_encode(self.ids[1], Waker::noop(), None) {
            self.plain.extend_from_slice(&chunk);
        }
        assert!(!events.is_empty() && self.plain.drain(..events.len()).eq(events.iter().copied()));
        let mut owed = self.owed(etcd).filter(|(.., is_skipped)| !is_skipped);
        for (event_type, object) in etcd.events(&events) {
            let (expected, pod, _) = owed.next().unwrap();
            assert!(event_type == expected && object.item() == pod.encode(etcd.schema.encoding));
            self.at = pod.revision;
        }
        true
    }

    /// A bookmark, or what a watcher without bookmarks gets instead.
    fn take_own_frame(&mut self, cache: &mut Cache, etcd: &Etcd, totals: &mut StepTotals) {
        let frame = match cache.take_skipped(self.ids[0]) {
            Some(event) => {
                let frame = cache.encoder_for(self.ids[0]).plain(&event);
                assert!(self.owed(etcd).all(|(.., is_skipped)| is_skipped), "it overtook an event");
                let (_, newest, _) = self.owed(etcd).last().unwrap();
                assert_eq!(etcd.events(&frame)[0].1.item(), newest.encode(etcd.schema.encoding));
                self.at = newest.revision;
                totals.skipped_sent += 1;
                frame.into()
            }
            None => Renderer { schema: &etcd.schema, detail: self.detail }
                .bookmark(cache.position(self.ids[0]), false),
        };
        let sent = self.gzip.push(&Piece::stored(&frame));
        assert_eq!(self.inflate(&sent), frame);
    }

    /// The inflater checks the CRC and the length.
    fn leave(mut self, cache: &mut Cache) {
        self.ids.into_iter().for_each(|id| cache.unsubscribe(id));
        self.inflater.write_all(&self.gzip.finish()).unwrap();
        assert_eq!(self.inflater.finish().unwrap(), b"");
    }
}

#[test]
fn each_stream_inflates_to_what_the_plain_watch_sends() {
    let mut totals = StepTotals::default();
    for seed in 0..8 {
        let rng = &mut Rng::with_seed(seed);
        let mut etcd =
            Etcd::new(if seed % 2 == 0 { Encoding::Json } else { Encoding::Protobuf }, 3, 12_000);
        let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), usize::MAX);
        let segments = Segments::new(1 << 20);
        let mut watchers = Vec::<GzipWatcher>::new();
        let usual = (SELECTIONS[if seed < 6 { 0 } else { 3 }], seed & 2 > 0, seed & 4 > 0);
        for turn in 0..300 {
            // A long burst overruns what a feed and its window remember.
            for _ in 0..if rng.u8(..150) == 0 { 200 } else { rng.usize(..3) } {
                let write = etcd.write(rng);
                etcd.deliver(&write, &mut cache);
            }
            // In the middle so many leave that the feed loses its window.
            let (wanted, leaving) = if (140..170).contains(&turn) { (0, 8) } else { (24, 100) };
            while watchers.len() < wanted {
                let (selection, omits, skips) = if rng.u8(..8) > 0 {
                    usual
                } else {
                    (rng.choice(SELECTIONS).unwrap(), rng.bool(), rng.bool())
                };
                let detail = Detail { omits_managed_fields: omits, ..Detail::FULL };
                let selector = selection.resolve(&etcd.schema);
                let is_streaming_list = rng.bool();
                let at = if is_streaming_list {
                    etcd.revision
                } else {
                    (etcd.revision + 3).saturating_sub(rng.u64(..30)).max(1)
                };
                let ids = [true, false].map(|shares_a_window| {
                    cache
                        .subscribe(
                            Interest {
                                selector: selector.clone(),
                                detail,
                                skips_noise: skips,
                                shares_a_window,
                            },
                            at,
                        )
                        .unwrap()
                });
                let gzip = gzip::Stream::default();
                let inflater = GzDecoder::new(Vec::new());
                let slowness = rng.choice([1, 1, 2, 30]).unwrap();
                let mut watcher = GzipWatcher {
                    ids,
                    selection,
                    detail,
                    skips,
                    gzip,
                    inflater,
                    plain: Vec::new(),
                    at,
                    slowness,
                    taken: None,
                };
                if is_streaming_list {
                    let view = View::new(cache.snapshot(), selector, true);
                    let mut listing = Listing::initial_events(
                        view,
                        etcd.schema.clone(),
                        detail,
                        Vec::new(),
                        true,
                    );
                    let mut events = Vec::new();
                    while let Some(chunk) = listing.next_chunk(&segments, Some(&mut watcher.gzip)) {
                        events.extend(watcher.inflate(&chunk));
                    }
                    assert_eq!(etcd.events(&events).len(), selection.of(&etcd.state).count());
                }
                watchers.push(watcher);
            }
            rng.shuffle(&mut watchers);
            for watcher in &mut watchers {
                if watcher.taken.is_none()
                    && rng.u8(..4) == 0
                    && let Some(Polled::Events(delivery)) =
                        cache.poll(watcher.ids[0], Waker::noop())
                {
                    watcher.taken = Some(delivery);
                    continue;
                }
                while rng.u8(..watcher.slowness) == 0
                    && watcher.take_turn(&mut cache, &etcd, &mut totals)
                {}
                if rng.u8(..40) == 0 {
                    watcher.take_own_frame(&mut cache, &etcd, &mut totals);
                }
            }
            watchers
                .extract_if(.., |_| rng.u8(..leaving) == 0)
                .for_each(|watcher| watcher.leave(&mut cache));
        }
        watchers.into_iter().for_each(|watcher| watcher.leave(&mut cache));
    }
    let StepTotals { in_step, out_of_step, back_in_step, skipped_sent } = totals;
    assert!(
        in_step > 1000 && out_of_step > 1000 && back_in_step > 300 && skipped_sent > 20,
        "{totals:?}"
    );
}

#[test]
fn watchers_in_step_are_sent_the_very_same_bytes() {
    let rng = &mut Rng::with_seed(1);
    let mut etcd = Etcd::new(Encoding::Json, 3, 10);
    let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), usize::MAX);
    let interest = Interest { shares_a_window: true, ..Selector::default().into() };
    let mut watchers =
        [(); 16].map(|()| (cache.subscribe(interest.clone(), 1).unwrap(), gzip::Stream::default()));
    for writes in [0, 1, 3] {
        for _ in 0..=writes {
            let write = etcd.write(rng);
            etcd.deliver(&write, &mut cache);
        }
        let chunks = watchers.each_mut().map(|(id, gzip)| {
            match cache.poll_and_encode(*id, Waker::noop(), Some(gzip)) {
                Polled::Events(chunk) => chunk,
                other => panic!("{other:?}"),
            }
        });
        assert!(writes == 0 || chunks.iter().all(|chunk| chunk.as_ptr() == chunks[0].as_ptr()));
    }
}

#[test]
fn only_a_few_feeds_of_a_mirror_have_a_window() {
    let rng = &mut Rng::with_seed(1);
    let mut etcd = Etcd::new(Encoding::Json, 3, 10);
    let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), usize::MAX);
    for round in 0..2 {
        let feeds = Vec::from_iter((0..20).map(|n| {
            let labels = labels::parse(&format!("!k{round}-{n}")).unwrap();
            let selector = Selector::resolve(&etcd.schema, None, &labels, &[]).unwrap();
            let interest = Interest { shares_a_window: true, ..selector.into() };
            [(); 16].map(|()| cache.subscribe(interest.clone(), etcd.revision).unwrap())
        }));
        let write = etcd.write(rng);
        etcd.deliver(&write, &mut cache);
        let in_step = feeds.iter().filter(|watchers| {
            let mut gzip = gzip::Stream::default();
            let next = cache.poll_and_encode(watchers[0], Waker::noop(), Some(&mut gzip));
            assert!(matches!(next, Polled::Events(_)));
            gzip.last_block.is_some()
        });
        assert_eq!(in_step.count(), 8);
        feeds.into_iter().flatten().for_each(|watcher| cache.unsubscribe(watcher));
    }
}

#[test]
fn frames_in_many_forms_stay_within_what_the_log_weighs() {
    let rng = &mut Rng::with_seed(1);
    let mut etcd = Etcd::new(Encoding::Json, 3, 4000);
    let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), usize::MAX);
    for _ in 0..300 {
        let write = etcd.write(rng);
        etcd.deliver(&write, &mut cache);
    }
    for (selection, omits_managed_fields) in
        SELECTIONS.into_iter().flat_map(|s| [(s, false), (s, true)])
    {
        let detail = Detail { omits_managed_fields, ..Detail::FULL };
        let interest = Interest { detail, ..selection.resolve(&etcd.schema).into() };
        let watcher = cache.subscribe(interest, 1).unwrap();
        let mut gzip = gzip::Stream::default();
        while let Polled::Events(_) = cache.poll_and_encode(watcher, Waker::noop(), Some(&mut gzip))
        {
        }
        assert!((1..=cache.log.weight() / 2).contains(&cache.log.frames.bytes()));
    }
}
