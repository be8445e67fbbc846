//! Two replicas and their informers, through gaps, upgrades, restarts, restores and broken connections.
//!
//! The core has no clock, so time is only the order of the steps.

use super::*;
use crate::{
    api::{list::Page, render::Renderer},
    cache::{Comparison, Encoder, Ending, Gap, NetChanges},
};

struct Replica {
    cache: Cache,
    /// Upstream can no longer give it the changes since its revision.
    lost: bool,
    /// How many upgrades there had been when it was last filled.
    upgrades: usize,
}

impl Replica {
    fn fill(etcd: &Etcd, history_limit: usize) -> Self {
        let cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), history_limit);
        Self { cache, lost: false, upgrades: etcd.upgrades }
    }
}

struct Informer {
    selection: Selection,
    bookmarks: bool,
    /// The revision of each object.
    held: BTreeMap<String, Revision>,
    /// `None` if it must list.
    revision: Option<Revision>,
    /// The replica, and the watch.
    watch: Option<(usize, WatcherId)>,
    /// Events that are on their way to it.
    in_transit: std::collections::VecDeque<(EventType, Object)>,
    /// Where a mirror takes over, after a replay or net changes from etcd.
    goes_on_from: Option<Revision>,
}

#[derive(Debug, Default)]
struct Totals {
    bridged: u32,
    unbridged: u32,
    resumed_elsewhere: u32,
    replayed: u32,
    bridged_from_etcd: u32,
}

struct World<'a> {
    rng: Rng,
    etcd: Etcd,
    replicas: [Replica; 2],
    informers: Vec<Informer>,
    history_limit: usize,
    /// The apiserver has no history from before the first of these, and etcd none from before the second.
    apiserver_started: Revision,
    restored: Revision,
    totals: &'a mut Totals,
}

impl World<'_> {
    fn step(&mut self) {
        let replica = self.rng.usize(..2);
        let informer = self.rng.usize(..self.informers.len());
        match self.rng.u8(..100) {
            0..25 => drop(self.etcd.write(&mut self.rng)),
            25..42 => self.follow(replica),
            42..44 => self.replicas[replica].lost = true,
            44 => self.restart_apiserver(),
            45 => self.restart_replica(replica),
            46 if self.rng.bool() => self.restore(),
            46 => {
                self.etcd.upgrades += 1;
                self.restart_apiserver();
            }
            47..54 => self.cut(informer),
            _ => drop(self.advance(informer, replica)),
        }
    }

    /// One change, a bookmark, or a refill.
    fn follow(&mut self, at: usize) {
        let etcd = &self.etcd;
        let replica = &mut self.replicas[at];
        if std::mem::take(&mut replica.lost) {
            let store = etcd.list(replica.cache.snapshot());
            let is_upgraded =
                std::mem::replace(&mut replica.upgrades, etcd.upgrades) != etcd.upgrades;
            let encoder = if is_upgraded { Encoder::Other } else { Encoder::Same };
            if let Ok(mut gap) = Gap::between(replica.cache.store(), store.clone(), encoder) {
                replica.cache.bridge(&mut gap);
                self.totals.bridged += 1;
                return;
            }
            assert!(replica.cache.revision() < self.restored, "only a restore cannot be bridged");
            self.totals.unbridged += 1;
            replica.cache.close(Ending::Expired);
            for informer in &mut self.informers {
                if let Some((_, id)) = informer.watch.take_if(|(replica, ..)| *replica == at) {
                    assert_eq!(
                        replica.cache.poll_and_encode(id, Waker::noop(), None),
                        Polled::End(Ending::Expired)
                    );
                    informer.revision = None;
                    informer.in_transit.clear();
                }
            }
            *replica = Replica::fill(etcd, self.history_limit);
            return;
        }
        match etcd.history.iter().find(|write| write.revision > replica.cache.revision()) {
            Some(write) => etcd.deliver(write, &mut replica.cache),
            None => replica.cache.advance(etcd.revision),
        }
        let ours = replica.cache.store();
        let revision = replica.cache.revision();
        let mut verification = Comparison::with(ours);
        etcd.state_at(revision).values().for_each(|pod| verification.push(&etcd.object(pod)));
        assert_eq!(verification.finish(), []);
    }

    fn restart_apiserver(&mut self) {
        self.apiserver_started = self.etcd.revision;
        self.replicas.iter_mut().for_each(|replica| replica.lost = true);
    }

    fn restart_replica(&mut self, at: usize) {
        for informer in 0..self.informers.len() {
            if self.informers[informer].watch.is_some_and(|(replica, ..)| replica == at) {
                self.cut(informer);
            }
        }
        self.replicas[at] = Replica::fill(&self.etcd, self.history_limit);
    }

    /// An informer is at a revision that a replica never saw. Only a restore leaves it without help.
    fn resume(&mut self, number: usize, replica: usize, from: Revision) {
        let etcd = &self.etcd;
        let informer = &mut self.informers[number];
        let ours = self.replicas[replica].cache.snapshot();
        let reached = if from >= self.apiserver_started {
            self.totals.replayed += 1;
            let missed = etcd.history.iter().filter(|write| write.revision > from);
            let events = missed.filter_map(|write| write.event(informer.selection));
            informer.in_transit =
                events.map(|(event_type, pod)| (event_type, etcd.object(&pod))).collect();
            etcd.revision
        } else if from >= self.restored {
            self.totals.bridged_from_etcd += 1;
            let then = etcd.list_of(&etcd.state_at(from), from, ours.clone());
            let net = NetChanges::between(&then, &ours).unwrap();
            let selector = informer.selection.resolve(&etcd.schema);
            let renderer = Renderer { schema: &etcd.schema, detail: Detail::FULL };
            let mut passed = 0;
            let chunks = std::iter::from_fn(|| net.next_chunk(&mut passed, &selector, renderer));
            informer.in_transit = chunks.flat_map(|chunk| etcd.events(&chunk)).collect();
            net.end
        } else {
            return informer.revision = None;
        };
        informer.goes_on_from = Some(reached);
    }

    /// Goes back to a backup, and raises the revision as Kubernetes' instructions demand.
    fn restore(&mut self) {
        let backup = self.rng.u64(1..=self.etcd.revision);
        self.etcd.state = self.etcd.state_at(backup);
        self.etcd.history.retain(|write| write.revision <= backup);
        self.etcd.revision += 100;
        self.restored = self.etcd.revision;
        self.restart_apiserver();
    }

    fn cut(&mut self, informer: usize) {
        let informer = &mut self.informers[informer];
        informer.in_transit.clear();
        informer.goes_on_from = None;
        if let Some((replica, id)) = informer.watch.take() {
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
        let Some((replica, id)) = informer.watch else {
            let cache = &mut self.replicas[chosen].cache;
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
            let revision = informer.goes_on_from.take().unwrap_or(revision);
            match cache.subscribe(selector.into(), revision) {
                Ok(id) => informer.watch = Some((chosen, id)),
                Err(_) => self.resume(number, chosen, revision),
            }
            return true;
        };
        let cache = &mut self.replicas[replica].cache;
        let next = cache.poll_and_encode(id, Waker::noop(), None);
        match &next {
            Polled::Events(chunk) => informer.in_transit = self.etcd.events(chunk).into(),
            Polled::End(Ending::Expired) => informer.revision = None,
            _ if informer.bookmarks => informer.revision = Some(cache.position(id)),
            _ => {}
        }
        if matches!(next, Polled::End(_)) {
            self.cut(number);
        }
        next != Polled::CaughtUp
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
        let etcd = Etcd::new(Encoding::Protobuf, 2, 1);
        let history_limit = rng.choice([0, usize::MAX]).unwrap();
        let replica = || Replica::fill(&etcd, history_limit);
        let informer = |_| Informer {
            selection: rng.choice(SELECTIONS).unwrap(),
            bookmarks: rng.bool(),
            held: BTreeMap::new(),
            revision: None,
            watch: None,
            in_transit: Default::default(),
            goes_on_from: None,
        };
        let replicas = [replica(), replica()];
        let informers = (0..4).map(informer).collect();
        let mut world = World {
            rng,
            etcd,
            replicas,
            informers,
            history_limit,
            apiserver_started: 0,
            restored: 0,
            totals: &mut totals,
        };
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
        [
            totals.bridged,
            totals.unbridged,
            totals.resumed_elsewhere,
            totals.replayed,
            totals.bridged_from_etcd
        ]
        .iter()
        .all(|count| *count > 100),
        "{totals:?}"
    );
}
