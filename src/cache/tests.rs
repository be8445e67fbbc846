//! The cache against a naive model of etcd.

mod fewer_bytes;
mod model;
mod outlines;
mod simulation;

use std::{collections::BTreeMap, sync::Arc, task::Waker};

use bytes::Bytes;
use fastrand::Rng;

use super::{
    Cache, Delivery, Listing, Paging, Polled, Rebuild, Segments, Store, View, WatcherId, gzip,
};
use crate::api::{
    Revision,
    accept::Encoding,
    checks::pod_schema,
    event::{Event, EventType, Framer},
    fields, labels,
    object::Object,
    render::Detail,
    schema::Schema,
    selector::Selector,
    tests::Pod,
};

type State = BTreeMap<String, Pod>;

/// A selector, and what it means in plain code.
#[derive(Clone, Copy)]
struct Selection {
    namespace: Option<&'static str>,
    labels: &'static str,
    fields: &'static str,
    matches: fn(&Pod) -> bool,
}

fn tier(pod: &Pod) -> Option<&str> {
    pod.labels.get("tier").map(String::as_str)
}

const SELECTIONS: [Selection; 8] = [
    Selection { namespace: None, labels: "", fields: "", matches: |_| true },
    Selection { namespace: Some("a"), labels: "", fields: "", matches: |p| p.namespace == "a" },
    Selection { namespace: None, labels: "tier=x", fields: "", matches: |p| tier(p) == Some("x") },
    Selection { namespace: None, labels: "tier!=x", fields: "", matches: |p| tier(p) != Some("x") },
    Selection {
        namespace: None,
        labels: "",
        fields: "spec.nodeName=1",
        matches: |p| p.node == "1",
    },
    Selection {
        namespace: None,
        labels: "",
        fields: "metadata.name=p1",
        matches: |p| p.name == "p1",
    },
    Selection {
        namespace: Some("a-b"),
        labels: "",
        fields: "metadata.name=p1",
        matches: |p| p.key() == "a-b/p1",
    },
    Selection {
        namespace: Some("a"),
        labels: "tier=y",
        fields: "spec.nodeName=",
        matches: |p| p.namespace == "a" && tier(p) == Some("y") && p.node.is_empty(),
    },
];

impl Selection {
    fn resolve(self, schema: &Schema) -> Selector {
        Selector::resolve(
            schema,
            self.namespace,
            &labels::parse(self.labels).unwrap(),
            &fields::parse(self.fields).unwrap(),
        )
        .unwrap()
    }

    fn of(self, state: &State) -> impl Iterator<Item = &Pod> {
        state.values().filter(move |pod| (self.matches)(pod))
    }
}

#[derive(Clone)]
struct Write {
    revision: Revision,
    before: Option<Pod>,
    after: Option<Pod>,
}

struct Etcd {
    schema: Arc<Schema>,
    revision: Revision,
    state: State,
    history: Vec<Write>,
    /// How many names each namespace has, and how long a note can be.
    names: usize,
    note_bytes: usize,
    /// Each upgrade of the apiserver gives every object other bytes.
    upgrades: usize,
}

impl Etcd {
    fn new(encoding: Encoding, names: usize, note_bytes: usize) -> Self {
        Self {
            schema: Arc::new(pod_schema(encoding)),
            revision: 1,
            state: State::new(),
            history: Vec::new(),
            names,
            note_bytes,
            upgrades: 0,
        }
    }

    fn write(&mut self, rng: &mut Rng) -> Write {
        // Other resources take revisions too.
        self.revision += rng.u64(1..4);
        let namespace = rng.choice(["a", "a-b", "a0"]).unwrap().into();
        let new = Pod {
            namespace,
            name: format!("p{}", rng.usize(..self.names)),
            uid: self.revision,
            ..Pod::default()
        };
        let before = self.state.remove(&new.key());
        let mut pod = Pod { revision: self.revision, ..before.clone().unwrap_or(new) };
        match rng.u8(..5) {
            0 => {
                pod.labels = rng
                    .choice([None, Some("x"), Some("y")])
                    .unwrap()
                    .map(|v| ("tier".into(), v.into()))
                    .into_iter()
                    .collect()
            }
            1 => pod.node = rng.choice(["", "1", "2"]).unwrap().into(),
            2 | 3 => pod.restarts += 1,
            _ => pod.note = "n".repeat(rng.usize(..=self.note_bytes)),
        }
        pod.managers = vec![format!("m{}", self.revision); rng.usize(..3)];
        let after = (before.is_none() || rng.u8(..4) > 0).then_some(pod);
        self.state.extend(after.clone().map(|pod| (pod.key(), pod)));
        self.history.push(Write { revision: self.revision, before, after });
        self.history.last().unwrap().clone()
    }

    fn state_at(&self, revision: Revision) -> State {
        let mut state = State::new();
        for write in self.history.iter().filter(|write| write.revision <= revision) {
            write.before.as_ref().map(|pod| state.remove(&pod.key()));
            state.extend(write.after.clone().map(|pod| (pod.key(), pod)));
        }
        state
    }

    fn object(&self, pod: &Pod) -> Object {
        let pod = Pod { note: pod.note.clone() + &"u".repeat(self.upgrades), ..pod.clone() };
        Object::parse(&self.schema, &pod.encode(self.schema.encoding)).unwrap()
    }

    fn list(&self, earlier: Store) -> Store {
        self.list_of(&self.state, self.revision, earlier)
    }

    fn list_of(&self, state: &State, revision: Revision, earlier: Store) -> Store {
        let mut rebuild = Rebuild::new(earlier);
        state.values().for_each(|pod| rebuild.push(self.object(pod)));
        rebuild.finish(revision)
    }

    fn deliver(&self, write: &Write, cache: &mut Cache) {
        let (event_type, pod) = write.event(SELECTIONS[0]).unwrap();
        cache.apply(event_type, self.object(&pod)).unwrap();
    }

    fn events(&self, chunk: &[u8]) -> Vec<(EventType, Object)> {
        let mut framer = Framer::new(self.schema.encoding);
        framer.push(chunk);
        let frames = std::iter::from_fn(|| framer.next_frame().unwrap());
        let event = |frame: bytes::BytesMut| match Event::parse(&self.schema, &frame).unwrap() {
            Event::Change(event_type, object) => (event_type, object),
            other => panic!("{other:?}"),
        };
        frames.map(event).collect()
    }

    fn body(
        &self,
        store: Store,
        selection: Selection,
        paging: Paging<'_>,
        gzip: bool,
        segments: &Segments,
    ) -> Vec<u8> {
        let selector = selection.resolve(&self.schema);
        let mut listing = Listing::list(
            View::new(store, selector, true),
            self.schema.clone(),
            Detail::FULL,
            paging,
            gzip,
        );
        let mut gzip = listing.is_compressed().then(gzip::Stream::default);
        let body =
            Vec::from_iter(std::iter::from_fn(|| listing.next_chunk(segments, gzip.as_mut())))
                .concat();
        assert!(listing.is_finished());
        gzip.map(|gzip| inflate(&[&body[..], &gzip.finish()].concat())).unwrap_or(body)
    }
}

impl Write {
    fn event(&self, selection: Selection) -> Option<(EventType, Pod)> {
        match [&self.before, &self.after].map(|pod| pod.clone().filter(selection.matches)) {
            [None, Some(after)] => Some((EventType::Added, after)),
            [Some(_), Some(after)] => Some((EventType::Modified, after)),
            [Some(before), None] => {
                Some((EventType::Deleted, Pod { revision: self.revision, ..before }))
            }
            [None, None] => None,
        }
    }
}

impl Cache {
    /// All that a subscription does for one chunk, with no write in between.
    pub(crate) fn poll_and_encode(
        &mut self,
        watcher: WatcherId,
        waker: &Waker,
        gzip: Option<&mut gzip::Stream>,
    ) -> Polled<Bytes> {
        loop {
            return match self.poll(watcher, waker) {
                None => continue,
                Some(Polled::Events(delivery)) => {
                    Polled::Events(self.send(watcher, delivery, gzip))
                }
                Some(Polled::Bookmark) => Polled::Bookmark,
                Some(Polled::CaughtUp) => Polled::CaughtUp,
                Some(Polled::End(ending)) => Polled::End(ending),
            };
        }
    }

    fn send(
        &mut self,
        watcher: WatcherId,
        delivery: Delivery,
        gzip: Option<&mut gzip::Stream>,
    ) -> Bytes {
        let chunk = delivery.encode(&self.encoder_for(watcher), gzip);
        self.note_sent(watcher, chunk.progress);
        chunk.bytes
    }
}

/// It checks the CRC and the length, and that there is only one member.
fn inflate(gzip: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    let mut decoder = flate2::bufread::GzDecoder::new(gzip);
    std::io::Read::read_to_end(&mut decoder, &mut plain).unwrap();
    assert!(decoder.into_inner().is_empty(), "bytes follow the first gzip member");
    plain
}

fn index_for(cache: &mut Cache, selector: &Selector) {
    if let Some(missing) = cache.missing_index(selector, 0) {
        cache.add_index(missing.build());
    }
}
