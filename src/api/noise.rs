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

/// A field by its JSON name and its protobuf number, and the parts of it that are noise. With no parts,
/// all of it is.
struct Part(&'static str, u64, &'static [Part]);

/// Every write changes these.
const METADATA: Part =
    Part("metadata", 1, &[Part("resourceVersion", 6, &[]), Part("managedFields", 17, &[])]);

const NODE: &[Part] =
    &[METADATA, Part("status", 3, &[Part("conditions", 4, &[Part("lastHeartbeatTime", 3, &[])])])];

const POD: &[Part] = &[
    METADATA,
    Part(
        "status",
        3,
        &[
            Part("conditions", 2, &[]),
            Part("containerStatuses", 8, &[]),
            Part("initContainerStatuses", 10, &[]),
            Part("ephemeralContainerStatuses", 13, &[]),
        ],
    ),
];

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

fn messages_alike(messages: [&[u8]; 2], noise: &[Part]) -> bool {
    let parts = |number| noise.iter().find(|part| part.1 == number).map(|part| part.2);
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

fn json_alike(values: [&str; 2], noise: &[Part]) -> bool {
    if let [Ok(a), Ok(b)] = values.map(serde_json::from_str::<Vec<&RawValue>>) {
        return all_pairs(&a, &b, |a, b| {
            a.get().starts_with('{') && json_alike([a.get(), b.get()], noise)
        });
    }
    let parts = |name: &str| noise.iter().find(|part| part.0 == name).map(|part| part.2);
    let [Ok(Members(mut a)), Ok(Members(mut b))] = values.map(Members::parse) else { return false };
    [&mut a, &mut b]
        .into_iter()
        .for_each(|members| members.retain(|(name, _)| !matches!(parts(&name.0), Some([]))));
    all_pairs(&a, &b, |(name, a), (other, b)| {
        name.0 == other.0
            && (a.get() == b.get()
                || parts(&name.0).is_some_and(|inner| json_alike([a.get(), b.get()], inner)))
    })
}

fn all_pairs<T>(a: &[T], b: &[T], alike: impl Fn(&T, &T) -> bool) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b))
}
