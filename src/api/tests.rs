//! Seeded properties of the parsers.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::{
    accept::Encoding,
    checks::{self, pod_schema},
    labels,
    object::Object,
    protobuf::Put,
    selector::Attribute,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: u64,
    pub revision: u64,
    pub labels: BTreeMap<String, String>,
    pub node: String,
    pub host_network: bool,
    /// An annotation, which no selector sees.
    pub note: String,
    /// In `managedFields`.
    pub managers: Vec<String>,
    /// In the status of a container, which is noise.
    pub restarts: u64,
}

impl Pod {
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn encode(&self, encoding: Encoding) -> Vec<u8> {
        let uid = self.uid.to_string();
        let revision = self.revision.to_string();
        if encoding == Encoding::Json {
            let mut metadata = json!({
                "annotations": { "resourceVersion": self.note }, "labels": self.labels, "name": self.name,
                "namespace": self.namespace, "resourceVersion": revision, "uid": uid,
            });
            if !self.managers.is_empty() {
                metadata["managedFields"] =
                    self.managers.iter().map(|name| json!({ "manager": name })).collect();
            }
            let status = json!({ "containerStatuses": [{ "restartCount": self.restarts }] });
            let spec =
                json!({ "nodeName": self.node, "hostNetwork": self.host_network.then_some(true) });
            return json!({ "decoy": { "metadata": { "name": "no" } }, "metadata": metadata, "spec": spec, "status": status }).to_string().into();
        }
        let mut metadata = Vec::new();
        let mut spec = Vec::new();
        let mut pod = Vec::new();
        for (number, value) in [(1, &self.name), (3, &self.namespace), (5, &uid), (6, &revision)] {
            metadata.put_bytes(number, value);
        }
        for (number, key, value) in
            self.labels.iter().map(|(k, v)| (11, &**k, v)).chain([(12, "note", &self.note)])
        {
            let mut entry = Vec::new();
            entry.put_bytes(1, key);
            entry.put_bytes(2, value);
            metadata.put_bytes(number, entry);
        }
        self.managers.iter().for_each(|name| metadata.put_bytes(17, name));
        let mut status = Vec::new();
        status.put_bytes(8, self.restarts.to_string());
        spec.put_bytes(10, &self.node);
        spec.put_varint(11, self.host_network.into());
        pod.put_bytes(1, metadata);
        pod.put_bytes(2, spec);
        pod.put_bytes(3, status);
        pod
    }
}

fn join(rng: &mut Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| *rng.choice(pieces).unwrap()).collect()
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..bytes.len().max(1)).min(bytes.len());
    match rng.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, rng.u8(..)),
        2 => drop(bytes.drain(at..bytes.len().min(at + 3))),
        _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

#[test]
fn scanners_find_what_was_encoded_and_survive_damage() {
    let awkward = ["a", "\"", "\\", "\n", "é", "\u{2028}", "{", "\0", &"x".repeat(100)];
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let pod = Pod {
            namespace: format!("n{}", join(rng, &awkward, 2)),
            name: format!("p{}", join(rng, &awkward, 2)),
            uid: seed,
            revision: rng.u64(1..1 << 40) >> rng.u8(..40),
            labels: (0..rng.usize(..4))
                .map(|_| (join(rng, &awkward, 2), join(rng, &awkward, 2)))
                .collect(),
            node: join(rng, &awkward, 3),
            host_network: rng.bool(),
            note: join(rng, &awkward, 6),
            managers: (0..rng.usize(..3)).map(|_| join(rng, &awkward, 2)).collect(),
            restarts: rng.u64(..3),
        };
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            let schema = pod_schema(encoding);
            let mut bytes = pod.encode(encoding);
            let object = Object::parse(&schema, &bytes).unwrap();
            let field = |label| {
                object
                    .value(&Attribute::Field(
                        schema.fields.iter().position(|f| f.label == label).unwrap(),
                    ))
                    .unwrap()
            };
            assert_eq!(
                (&*object.key, object.revision, object.item()),
                (&*pod.key(), pod.revision, &bytes[..])
            );
            assert!(
                object
                    .labels()
                    .eq(pod.labels.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())))
            );
            let expected = [&*pod.node, &pod.host_network.to_string(), ""];
            assert_eq!(
                ["spec.host", "spec.hostNetwork", "status.phase"].map(field),
                expected.map(str::as_bytes)
            );
            for (revision, omits) in [(7, false), (7, true), (pod.revision, true)] {
                let mut expected = Pod { revision, ..pod.clone() };
                expected.managers.retain(|_| !omits);
                let [item, _] = object.edited(encoding, revision, omits);
                assert_eq!(item, expected.encode(encoding), "seed {seed}");
            }
            for _ in 0..4 {
                checks::upstream(encoding, &bytes);
                mutate(rng, &mut bytes);
            }
        }
    }
}

#[test]
fn selectors_mean_the_same_when_written_again() {
    let pieces = [
        "k", "a.io/k", "5", "in", "notin", " ", "=", "==", "!=", "!", "(", ")", ",", ">", "<",
        "\\", " in (", "*",
    ];
    let rng = &mut Rng::with_seed(1);
    let texts: Vec<_> = (0..30_000).map(|_| join(rng, &pieces, 7)).collect();
    texts.iter().for_each(|text| checks::text(text.as_bytes()));
    assert!(
        texts.iter().filter(|text| labels::parse(text).is_some_and(|all| !all.is_empty())).count()
            > 1000
    );
}

#[test]
fn no_odd_path_is_a_read() {
    let pieces = [
        "/api/v1",
        "/apis/a.io/v1",
        "/namespaces",
        "/pods",
        "/a",
        "/",
        "/..",
        "%2F",
        "/watch",
        "?watch",
        "?limit=1",
        "\n*/*",
    ];
    let rng = &mut Rng::with_seed(1);
    (0..30_000).for_each(|_| checks::request(join(rng, &pieces, 6).as_bytes()));
}
