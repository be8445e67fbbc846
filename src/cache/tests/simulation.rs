//! Two replicas and their informers, through gaps, restores and broken connections.
//!
//! The core has no clock, so time is only the order of the steps.

use std::task::Waker;

use super::*;
use crate::{
    api::list::Page,
    cache::{Ending, Next, WatcherId},
};

struct Replica {
    cache: Cache,
    /// Counts the caches that it has had.
    generation: u32,
    /// Upstream can no longer give it the changes since its revision.
    lost: bool,
}

struct Informer {
    selection: Selection,
    bookmarks: bool,
    /// The revision of each object.
    held: BTreeMap<String, Revision>,
    /// `None` if it must list.
    revision: Option<Revision>,
    /// The replica, its generation, and the watch.
    watch: Option<(usize, u32, WatcherId)>,
    /// Events that are on their way to it.
    in_transit: std::collections::VecDeque<(EventType, Object)>,
}

#[derive(Debug, Default)]
struct Totals {
    bridged: u32,
    unbridged: u32,
    resumed_elsewhere: u32,
}

struct World<'a> {
    rng: Rng,
    etcd: Etcd,
    replicas: [Replica; 2],
    informers: Vec<Informer>,
    history_limit: usize,
    totals: &'a mut Totals,
}

impl World<'_> {
    fn step(&mut self) {
        let (replica, informer) = (self.rng.usize(..2), self.rng.usize(..self.informers.len()));
        match self.rng.u8(..100) {
            0..25 => drop(self.etcd.write(&mut self.rng)),
            25..42 => self.follow(replica),
            42..46 => self.replicas[replica].lost = true,
            46 => self.restore(),
            47..54 => self.cut(informer),
            _ => drop(self.advance(informer, replica)),
        }
    }

    /// One change, a bookmark, or a refill.
    fn follow(&mut self, at: usize) {
        let (etcd, replica) = (&self.etcd, &mut self.replicas[at]);
        if std::mem::take(&mut replica.lost) {
            let store = etcd.list(replica.cache.snapshot());
            if replica.cache.bridge(&store).is_ok() {
                self.totals.bridged += 1;
                return;
            }
            self.totals.unbridged += 1;
            replica.cache.close(Ending::Expired);
            for informer in &mut self.informers {
                if let Some((_, _, id)) = informer.watch.take_if(|(replica, ..)| *replica == at) {
                    assert_eq!(replica.cache.poll(id, Waker::noop()), Next::End(Ending::Expired));
                    informer.revision = None;
                    informer.in_transit.clear();
                }
            }
            (replica.cache, replica.generation) = (
                Cache::new(etcd.schema.clone(), store, self.history_limit),
                replica.generation + 1,
            );
            return;
        }
        match etcd.history.iter().find(|write| write.revision > replica.cache.revision()) {
            Some(write) => etcd.deliver(write, &mut replica.cache),
            None => replica.cache.advance(etcd.revision),
        }
    }

    /// Goes back to a backup, and raises the revision as Kubernetes' instructions demand.
    fn restore(&mut self) {
        let backup = self.rng.u64(1..=self.etcd.revision);
        self.etcd.state = self.etcd.state_at(backup);
        self.etcd.history.retain(|write| write.revision <= backup);
        self.etcd.revision += 100;
        self.replicas.iter_mut().for_each(|replica| replica.lost = true);
    }

    fn cut(&mut self, informer: usize) {
        let informer = &mut self.informers[informer];
        informer.in_transit.clear();
        if let Some((replica, _, id)) = informer.watch.take() {
            self.replicas[replica].cache.unsubscribe(id);
        }
    }

    /// The next thing that an informer does. Returns whether there was anything.
    fn advance(&mut self, number: usize, chosen: usize) -> bool {
        let informer = &mut self.informers[number];
        let selector = informer.selection.resolve(&self.etcd.schema);
        if let Some((event_type, object)) = informer.in_transit.pop_front() {
            informer.held.remove(&*object.key);
            informer.held.extend(
                (event_type != EventType::Deleted)
                    .then(|| (object.key.to_string(), object.revision)),
            );
            informer.revision = Some(object.revision);
            return true;
        }
        let Some((replica, _, id)) = informer.watch else {
            let Replica { cache, generation, .. } = &mut self.replicas[chosen];
            self.totals.resumed_elsewhere +=
                u32::from(informer.revision.is_some_and(|revision| revision != cache.revision()));
            let revision = *informer.revision.get_or_insert_with(|| {
                let body = self.etcd.body(
                    {
                        index_for(cache, &selector);
                        cache.snapshot()
                    },
                    informer.selection,
                    Paging::default(),
                    false,
                    &Segments::new(0),
                );
                let page = Page::parse(self.etcd.schema.encoding, &body).unwrap();
                let objects =
                    page.items.iter().map(|item| Object::parse(&self.etcd.schema, item).unwrap());
                informer.held =
                    objects.map(|object| (object.key.to_string(), object.revision)).collect();
                page.revision
            });
            match cache.subscribe(selector, Projection::Full, revision) {
                Ok(id) => informer.watch = Some((chosen, *generation, id)),
                Err(_) => informer.revision = None,
            }
            return true;
        };
        let cache = &mut self.replicas[replica].cache;
        let next = cache.poll(id, Waker::noop());
        match &next {
            Next::Events(chunk) => informer.in_transit = self.etcd.events(chunk).into(),
            Next::End(Ending::Expired) => informer.revision = None,
            _ if informer.bookmarks => informer.revision = Some(cache.position(id)),
            _ => {}
        }
        if matches!(next, Next::End(_)) {
            self.cut(number);
        }
        next != Next::CaughtUp
    }

    fn settle(&mut self) {
        for replica in 0..2 {
            while self.replicas[replica].lost
                || self.replicas[replica].cache.revision() < self.etcd.revision
            {
                self.follow(replica);
            }
        }
        for informer in 0..self.informers.len() {
            let settled = (0..1000).any(|_| !self.advance(informer, informer % 2));
            assert!(settled, "an informer never caught up");
        }
    }
}

#[test]
fn every_informer_converges_and_keeps_no_deleted_object() {
    let mut totals = Totals::default();
    let seeds =
        std::env::var("LEVEE_SIMULATION_SEEDS").map_or(3000, |seeds| seeds.parse().unwrap());
    let mut wrong = Vec::new();
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let (etcd, history_limit) =
            (Etcd::new(Encoding::Protobuf, 2, 1), rng.choice([0, usize::MAX]).unwrap());
        let replica = || Replica {
            cache: Cache::new(etcd.schema.clone(), etcd.list(Store::default()), history_limit),
            generation: 0,
            lost: false,
        };
        let informer = |_| Informer {
            selection: rng.choice(SELECTIONS).unwrap(),
            bookmarks: rng.bool(),
            held: BTreeMap::new(),
            revision: None,
            watch: None,
            in_transit: Default::default(),
        };
        let (replicas, informers) = ([replica(), replica()], (0..4).map(informer).collect());
        let mut world =
            World { rng, etcd, replicas, informers, history_limit, totals: &mut totals };
        (0..200).for_each(|_| world.step());
        world.settle();
        for informer in &world.informers {
            let expected =
                informer.selection.of(&world.etcd.state).map(|pod| (pod.key(), pod.revision));
            wrong.extend((informer.held != expected.collect()).then_some((
                seed,
                informer.selection.labels,
                informer.selection.fields,
            )));
        }
    }
    assert_eq!(wrong, []);
    assert!(
        totals.bridged > 1000 && totals.unbridged > 100 && totals.resumed_elsewhere > 1000,
        "{totals:?}"
    );
}
