//! Updates that change nothing of interest to most agents.

use serde_json::value::RawValue;

use super::{
    accept::Encoding,
    json::{self, Members},
    protobuf::{self, Value},
    resource::Resource,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Noise {
    NodeHeartbeats,
    PodContainerStatus,
}

/// A field that is noise, or that holds some.
struct NoisyField {
    json_name: &'static str,
    protobuf_number: u64,
    /// The parts of it that are noise. With no parts, all of it is.
    parts: &'static [NoisyField],
}

const fn all_of(json_name: &'static str, protobuf_number: u64) -> NoisyField {
    parts_of(json_name, protobuf_number, &[])
}

const fn parts_of(
    json_name: &'static str,
    protobuf_number: u64,
    parts: &'static [NoisyField],
) -> NoisyField {
    NoisyField { json_name, protobuf_number, parts }
}

/// Every write changes these.
const METADATA: NoisyField =
    parts_of("metadata", 1, &[all_of("resourceVersion", 6), all_of("managedFields", 17)]);

const NODE_CONDITIONS: NoisyField = parts_of("conditions", 4, &[all_of("lastHeartbeatTime", 3)]);
const NODE: &[NoisyField] = &[METADATA, parts_of("status", 3, &[NODE_CONDITIONS])];

const POD_STATUS: &[NoisyField] = &[
    all_of("conditions", 2),
    all_of("containerStatuses", 8),
    all_of("initContainerStatuses", 10),
    all_of("ephemeralContainerStatuses", 13),
];
const POD: &[NoisyField] = &[METADATA, parts_of("status", 3, POD_STATUS)];

impl Noise {
    /// A resource has at most one kind.
    pub fn of(resource: &Resource) -> Option<Self> {
        match (&*resource.group, &*resource.version, &*resource.plural) {
            ("", "v1", "nodes") => Some(Self::NodeHeartbeats),
            ("", "v1", "pods") => Some(Self::PodContainerStatus),
            _ => None,
        }
    }

    /// Whether two versions of an item differ in nothing else. What we cannot read counts as different.
    pub fn is_all_that_differs(self, encoding: Encoding, items: [&[u8]; 2]) -> bool {
        let noise = match self {
            Self::NodeHeartbeats => NODE,
            Self::PodContainerStatus => POD,
        };
        match encoding {
            Encoding::Protobuf => messages_alike(items, noise),
            Encoding::Json => {
                matches!(items.map(json::utf8), [Ok(a), Ok(b)] if json_alike([a, b], noise))
            }
        }
    }
}

fn messages_alike(messages: [&[u8]; 2], noise: &[NoisyField]) -> bool {
    let parts = |number| {
        noise.iter().find(|field| field.protobuf_number == number).map(|field| field.parts)
    };
    let fields = messages.map(|message| {
        let fields = protobuf::fields(message)
            .filter(|field| !field.is_ok_and(|field| matches!(parts(field.number), Some([]))));
        fields.collect::<Result<Vec<_>, _>>()
    });
    let [Ok(a), Ok(b)] = fields else { return false };
    all_pairs(&a, &b, |a, b| match (parts(a.number), a.value, b.value) {
        (Some(inner), Value::Bytes(x), Value::Bytes(y)) => {
            a.number == b.number && messages_alike([x, y], inner)
        }
        _ => a.encoded == b.encoded,
    })
}

fn json_alike(values: [&str; 2], noise: &[NoisyField]) -> bool {
    if let [Ok(a), Ok(b)] = values.map(serde_json::from_str::<Vec<&RawValue>>) {
        return all_pairs(&a, &b, |a, b| {
            a.get().starts_with('{') && json_alike([a.get(), b.get()], noise)
        });
    }
    let parts =
        |name: &str| noise.iter().find(|field| field.json_name == name).map(|field| field.parts);
    let [Ok(mut a), Ok(mut b)] = values.map(Members::parse) else { return false };
    for members in [&mut a, &mut b] {
        members.all.retain(|member| !matches!(parts(&member.name), Some([])));
    }
    all_pairs(&a.all, &b.all, |a, b| {
        let differ_in_noise = |inner| json_alike([a.value, b.value], inner);
        a.name == b.name && (a.value == b.value || parts(&a.name).is_some_and(differ_in_noise))
    })
}

fn all_pairs<T>(a: &[T], b: &[T], alike: impl Fn(&T, &T) -> bool) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b))
}
