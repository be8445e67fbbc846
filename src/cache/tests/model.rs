//! Lists and watches, compared with what a naive model gives.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Wake, Waker},
    time::{Duration, Instant},
};

use super::*;
use crate::{
    api::{list::Page, token::ContinueToken},
    cache::{Ending, Extent},
};

fn encoding(seed: u64) -> Encoding {
    if seed.is_multiple_of(2) { Encoding::Json } else { Encoding::Protobuf }
}

#[test]
fn pages_at_any_revision_hold_what_the_model_held() {
    let mut reused_segments = false;
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let segments = Segments::new(4 << 20);
        // Some runs are large enough for shared and compressed segments.
        let mut etcd = Etcd::new(encoding(seed), 12, if seed % 4 == 1 { 60_000 } else { 10 });
        let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), usize::MAX);
        for _ in 0..40 {
            // Writes go on while an index is built.
            let selection = rng.choice(SELECTIONS).unwrap();
            let missing = cache.missing_index(&selection.resolve(&etcd.schema), 0);
            for _ in 0..4 {
                let write = etcd.write(rng);
                etcd.deliver(&write, &mut cache);
            }
            missing.into_iter().for_each(|missing| cache.add_index(missing.build()));
            if rng.u8(..8) == 0 {
                cache.drop_indexes();
            }
            let revision = rng.u64(1..=etcd.revision);
            let limit = rng.choice([None, Some(1), Some(7)]).unwrap();
            let expected: Vec<_> = selection
                .of(&etcd.state_at(revision))
                .map(|pod| pod.encode(etcd.schema.encoding))
                .collect();
            let mut items = Vec::new();
            let mut start = None::<String>;
            loop {
                let paging = Paging {
                    namespace: selection.namespace,
                    start: start.as_deref(),
                    limit,
                    count_remaining: true,
                };
                let store = cache.snapshot_at(revision).unwrap().finish();
                let body = etcd.body(store.clone(), selection, paging, rng.bool(), &segments);
                let page = Page::parse(etcd.schema.encoding, &body).unwrap();
                assert!(
                    page.revision == revision && page.items.len() <= limit.unwrap_or(usize::MAX)
                );
                items.extend(page.items.iter().map(|item| item.to_vec()));
                let Some(token) = ContinueToken::decode(&page.continue_token) else { break };
                if let Some(baseline) = cache.baseline_for(store.revision) {
                    assert!(cache.retain(baseline.weigh(&store)).is_empty());
                }
                start = Some(token.start);
            }
            assert!(items == expected, "seed {seed}");
        }
        let built = [(); 2].map(|()| {
            etcd.body(cache.snapshot(), SELECTIONS[0], Paging::default(), true, &segments);
            segments.built()
        });
        assert_eq!(built[0], built[1]);
        reused_segments |= built[0] > 0;
    }
    assert!(reused_segments);
}

#[test]
fn a_write_costs_a_list_at_most_a_few_new_segments() {
    let rng = &mut Rng::with_seed(1);
    let segments = Segments::new(64 << 20);
    let mut etcd = Etcd::new(Encoding::Protobuf, 1000, 12_000);
    (0..3000).for_each(|_| drop(etcd.write(rng)));
    let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), 0);
    for round in 0..10 {
        let before = segments.built();
        let write = etcd.write(rng);
        etcd.deliver(&write, &mut cache);
        etcd.body(cache.snapshot(), SELECTIONS[0], Paging::default(), false, &segments);
        assert!(if round == 0 { segments.built() > 30 } else { segments.built() - before <= 3 });
    }
}

#[test]
fn plain_lists_share_their_bytes_unless_they_would_flood_the_pool() {
    let rng = &mut Rng::with_seed(1);
    let mut etcd = Etcd::new(Encoding::Json, 1000, 12_000);
    (0..3000).for_each(|_| drop(etcd.write(rng)));
    let store = etcd.list(Store::default());
    let chunks = |segments: &Segments| {
        let selector = SELECTIONS[0].resolve(&etcd.schema);
        let schema = etcd.schema.clone();
        let mut listing = Listing::list(
            View::new(store.clone(), selector, true),
            schema,
            Detail::FULL,
            Paging::default(),
            false,
        );
        Vec::from_iter(std::iter::from_fn(|| listing.next_chunk(segments, None)))
    };
    let roomy = Segments::new(64 << 20);
    let tight = Segments::new(1 << 20);
    let first = chunks(&roomy);
    let second = chunks(&roomy);
    let copies = first.iter().zip(&second).filter(|(a, b)| a.as_ptr() != b.as_ptr());
    assert_eq!(copies.count(), 2, "only the head and the tail are a list's own");
    assert_eq!((chunks(&tight), tight.weight()), (first, 0));
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct ModelWatcher {
    id: WatcherId,
    selection: Selection,
    /// It has been sent everything up to here.
    at: Revision,
    woken: Arc<Woken>,
    asleep: bool,
}

#[test]
fn watchers_get_each_event_once_in_order_or_a_clean_prefix() {
    let mut fell_off = 0;
    let mut delivered = 0;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let mut etcd = Etcd::new(encoding(seed), 3, 10);
        let history = rng.choice([0, 100_000, usize::MAX]).unwrap();
        let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), history);
        let mut watchers = Vec::<ModelWatcher>::new();
        let mut now = Instant::now();
        for _ in 0..60 {
            // A long burst overruns the matches that a feed remembers.
            for _ in 0..if rng.u8(..40) == 0 { 200 } else { rng.usize(..4) } {
                let write = etcd.write(rng);
                etcd.deliver(&write, &mut cache);
            }
            now += Duration::from_secs(1);
            cache.take_wakers(now).into_iter().for_each(Waker::wake);
            let selection = rng.choice(SELECTIONS).unwrap();
            let at = (etcd.revision + 5).saturating_sub(rng.u64(..40)).max(1);
            match cache.subscribe(selection.resolve(&etcd.schema).into(), at) {
                Ok(id) => watchers.push(ModelWatcher {
                    id,
                    selection,
                    at,
                    woken: Arc::default(),
                    asleep: false,
                }),
                Err(error) => assert!(at < error.oldest && history != usize::MAX),
            }
            watchers.retain_mut(|watcher| {
                let selection = watcher.selection;
                let at = watcher.at;
                let later =
                    &etcd.history[etcd.history.partition_point(|write| write.revision <= at)..];
                let mut owed = later.iter().filter_map(|write| write.event(selection)).peekable();
                let next_owed = owed.peek().map(|(_, pod)| pod.revision);
                assert!(
                    next_owed.is_none_or(|next| cache.position(watcher.id) < next),
                    "a bookmark would run ahead"
                );
                assert!(
                    next_owed.is_none() || !watcher.asleep || watcher.woken.0.load(Relaxed),
                    "it was not woken"
                );
                if rng.bool() {
                    return true;
                }
                watcher.woken.0.store(false, Relaxed);
                let next = cache.poll_and_encode(watcher.id, &watcher.woken.clone().into(), None);
                watcher.asleep = next == Polled::CaughtUp;
                match &next {
                    Polled::Events(chunk) => {
                        for (event_type, object) in etcd.events(chunk) {
                            let (expected, pod) = owed.next().unwrap();
                            assert_eq!(
                                (event_type, object.item()),
                                (expected, &pod.encode(etcd.schema.encoding)[..])
                            );
                            watcher.at = pod.revision;
                            delivered += 1;
                        }
                    }
                    Polled::CaughtUp | Polled::Bookmark => assert_eq!(
                        (next_owed, cache.position(watcher.id)),
                        (None, at.max(etcd.revision))
                    ),
                    other => {
                        assert!(*other == Polled::End(Ending::Clean) && history != usize::MAX);
                        fell_off += 1;
                    }
                }
                let stays = !matches!(next, Polled::End(_)) && rng.u8(..10) > 0;
                if !stays {
                    cache.unsubscribe(watcher.id);
                }
                stays
            });
        }
        watchers.iter().for_each(|watcher| cache.unsubscribe(watcher.id));
        assert_eq!((cache.usage().feeds, cache.usage().watchers), (0, 0));
    }
    assert!(fell_off > 100 && delivered > 10_000, "{fell_off} {delivered}");
}

#[test]
fn changes_that_cannot_follow_are_refused() {
    let etcd = Etcd::new(Encoding::Json, 1, 0);
    let pod = |uid, revision| {
        etcd.object(&Pod {
            namespace: "a".into(),
            name: "p".into(),
            uid,
            revision,
            ..Pod::default()
        })
    };
    let mut cache = Cache::new(etcd.schema.clone(), Store::default(), 0);
    assert!(cache.apply(EventType::Modified, pod(1, 5)).is_err());
    cache.apply(EventType::Added, pod(1, 5)).unwrap();
    for (event_type, uid, revision) in
        [(EventType::Modified, 1, 5), (EventType::Added, 1, 6), (EventType::Deleted, 2, 6)]
    {
        assert!(cache.apply(event_type, pod(uid, revision)).is_err());
    }
    assert_eq!((cache.revision(), cache.store().len()), (5, 1));
}

#[test]
fn a_busy_feed_is_woken_late_and_a_quiet_one_beside_it_at_once() {
    let etcd = Etcd::new(Encoding::Json, 1, 0);
    let now = Instant::now();
    let mut cache = Cache::new(etcd.schema.clone(), Store::default(), usize::MAX);
    let mut subscribe =
        |selection: Selection| cache.subscribe(selection.resolve(&etcd.schema).into(), 0).unwrap();
    let watchers =
        Vec::from_iter((0..1000).map(|_| SELECTIONS[0]).chain([SELECTIONS[1]]).map(&mut subscribe));
    for (revision, namespace, woken) in [(1, "b", 1000), (2, "a", 1), (3, "b", 0)] {
        for watcher in &watchers {
            while revision < 3
                && cache.poll_and_encode(*watcher, Waker::noop(), None) != Polled::CaughtUp
            {
            }
        }
        let pod = Pod {
            namespace: namespace.into(),
            name: format!("p{revision}"),
            revision,
            ..Pod::default()
        };
        cache.apply(EventType::Added, etcd.object(&pod)).unwrap();
        assert_eq!(cache.take_wakers(now).len(), woken);
    }
    assert_eq!(cache.take_wakers(cache.next_wake().unwrap()).len(), 1000);
    let Polled::Events(chunk) = cache.poll_and_encode(watchers[0], Waker::noop(), None) else {
        panic!()
    };
    assert_eq!((etcd.events(&chunk).len(), cache.next_wake()), (2, None));
}

#[test]
fn one_client_cannot_take_every_index() {
    let etcd = Etcd::new(Encoding::Json, 1, 0);
    let mut cache = Cache::new(etcd.schema.clone(), Store::default(), 0);
    let mut gets_index = |client, label: u32| {
        let labels = labels::parse(&format!("k{label}=v")).unwrap();
        let selector = Selector::resolve(&etcd.schema, None, &labels, &[]).unwrap();
        cache.missing_index(&selector, client).map(|index| cache.add_index(index.build())).is_some()
    };
    assert_eq!((0..20).filter(|label| gets_index(1, *label)).count(), 4);
    assert!(gets_index(2, 20));
}

#[test]
fn a_watcher_renders_nothing_while_it_holds_the_cache_and_needs_no_log_afterwards() {
    let rng = &mut Rng::with_seed(1);
    let mut etcd = Etcd::new(Encoding::Json, 3, 10);
    let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), 0);
    let watcher = cache.subscribe(Selector::default().into(), etcd.revision).unwrap();
    let mut write = |cache: &mut Cache, count| {
        for _ in 0..count {
            let write = etcd.write(rng);
            etcd.deliver(&write, cache);
        }
    };
    write(&mut cache, 3);
    let Some(Polled::Events(delivery)) = cache.poll(watcher, Waker::noop()) else { panic!() };
    assert_eq!(cache.log.frames.bytes(), 0);

    // The writer goes on, until the log has dropped those changes.
    write(&mut cache, 100);
    let chunk = cache.send(watcher, delivery, None);
    let revisions = etcd.events(&chunk).into_iter().map(|(_, object)| object.revision);
    assert!(revisions.eq(etcd.history[..3].iter().map(|write| write.revision)));
    assert_eq!(cache.poll_and_encode(watcher, Waker::noop(), None), Polled::End(Ending::Clean));
    cache.unsubscribe(watcher);
    assert_eq!(cache.log.frames.bytes(), 0, "frames outlived their changes");
}

/// A cache that has logged the creation of `count` pods in the namespace `b`.
fn cache_of_many(etcd: &Etcd, count: u64) -> Cache {
    let mut cache = Cache::new(etcd.schema.clone(), Store::default(), usize::MAX);
    for revision in 1..=count {
        let name = format!("p{revision:05}");
        let pod = Pod { namespace: "b".into(), name, revision, ..Pod::default() };
        cache.apply(EventType::Added, etcd.object(&pod)).unwrap();
    }
    cache
}

#[test]
fn a_watcher_far_behind_lets_go_of_the_cache_as_it_searches_the_log() {
    let etcd = Etcd::new(Encoding::Json, 1, 0);
    let mut cache = cache_of_many(&etcd, 1000);
    let revision = 1001;
    let own = Pod { namespace: "a".into(), name: "p".into(), revision, ..Pod::default() };
    cache.apply(EventType::Added, etcd.object(&own)).unwrap();
    let watcher = cache.subscribe(SELECTIONS[1].resolve(&etcd.schema).into(), 0).unwrap();
    for _ in 0..3 {
        assert!(cache.poll(watcher, Waker::noop()).is_none());
        assert_eq!(cache.position(watcher), 0, "a bookmark would run ahead");
    }
    let Some(Polled::Events(delivery)) = cache.poll(watcher, Waker::noop()) else { panic!() };
    assert_eq!(etcd.events(&cache.send(watcher, delivery, None)).len(), 1);
    assert_eq!(cache.position(watcher), revision);
}

#[test]
fn the_extent_of_a_large_namespace_is_estimated_from_its_start() {
    let etcd = Etcd::new(Encoding::Json, 1, 0);
    let selector = Selector::resolve(&etcd.schema, Some("b"), &[], &[]).unwrap();
    for count in [10, 5000, 40_000] {
        let store = cache_of_many(&etcd, count).snapshot();
        let extent = Extent::of(&store, &selector, true, None);
        assert_eq!(extent.scanned, store.len());
        for estimate in [extent.page_bytes, extent.range_bytes] {
            assert!(estimate.abs_diff(store.objects_weight()) < estimate / 50, "{extent:?}");
        }
    }
}
