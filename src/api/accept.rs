//! Content negotiation.

use std::cmp::Reverse;

use http::{HeaderMap, HeaderValue, header};

use super::{builtin, resource::Resource, schema::TypeNames};

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Encoding {
    Json,
    Protobuf,
}

impl Encoding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Protobuf => "protobuf",
        }
    }

    pub fn content_type(self, watch: bool) -> HeaderValue {
        HeaderValue::from_static(match (self, watch) {
            (Self::Json, _) => JSON,
            (Self::Protobuf, false) => PROTOBUF,
            (Self::Protobuf, true) => "application/vnd.kubernetes.protobuf;stream=watch",
        })
    }

    /// The encoding in which a caller gets errors.
    pub fn for_errors(headers: &HeaderMap) -> Self {
        match headers.get(header::ACCEPT) {
            Some(accept) if accept.as_bytes().starts_with(PROTOBUF.as_bytes()) => Self::Protobuf,
            _ => Self::Json,
        }
    }
}

/// How much of each object a caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Projection {
    Full,
    /// `PartialObjectMetadata`.
    Metadata,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub encoding: Encoding,
    pub projection: Projection,
}

impl Form {
    /// The form that the apiserver would choose, unless that is one that we cannot write.
    pub fn negotiate(accept: &str, builtin: bool, watch: bool) -> Option<Self> {
        if accept.is_empty() {
            return Some(Self { encoding: Encoding::Json, projection: Projection::Full });
        }
        let mut clauses =
            accept.split(',').map(|text| Clause::parse(text, watch)).collect::<Option<Vec<_>>>()?;
        // Go's sort is stable only up to this length.
        if clauses.len() > 12 {
            return None;
        }
        clauses.sort_by_key(|clause| (Reverse(clause.quality), clause.wildcards));
        // Custom resources have no protobuf form, but their metadata does.
        let unavailable = Self { encoding: Encoding::Protobuf, projection: Projection::Full };
        clauses.iter().find(|clause| builtin || clause.form != Some(unavailable))?.form
    }

    /// The same for a GET. Its object has the form of a watch's, but it cannot be streamed.
    pub fn of_one_object(accept: &str, builtin: bool) -> Option<Self> {
        Self::negotiate(accept, builtin, true).filter(|_| !accept.contains("stream="))
    }

    /// Whether our bytes would differ from the apiserver's, for a caller who does or does not get
    /// pretty-printed JSON.
    pub fn needs_the_apiserver(self, resource: &Resource, pretty: bool) -> bool {
        let is_pretty = pretty && self.encoding == Encoding::Json;
        let lacks_annotations = self.projection == Projection::Metadata
            && builtin::has_conversion_annotations(resource);
        is_pretty || lacks_annotations
    }

    /// All that an encoding can carry. Of a custom resource, protobuf carries only the metadata.
    pub fn whole(resource: &Resource, encoding: Encoding) -> Self {
        let full = encoding == Encoding::Json || resource.is_builtin();
        Self { encoding, projection: if full { Projection::Full } else { Projection::Metadata } }
    }

    /// The `Accept` header that asks for exactly this form.
    pub fn accept(self, watch: bool) -> String {
        let media = if self.encoding == Encoding::Json { JSON } else { PROTOBUF };
        match self.projection {
            Projection::Full => media.into(),
            Projection::Metadata => format!("{media};as={};g=meta.k8s.io;v=v1", partial(watch)),
        }
    }
}

fn partial(watch: bool) -> &'static str {
    if watch { TypeNames::METADATA.kind } else { TypeNames::METADATA.list_kind }
}

/// Whether the apiserver would compress a large answer: it knows only the bare token.
pub fn accepts_gzip(headers: &HeaderMap) -> bool {
    let codings = headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    codings.is_some_and(|codings| codings.split(',').any(|coding| coding.trim() == "gzip"))
}

pub fn is_gzip(response_headers: &HeaderMap) -> bool {
    response_headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding == "gzip")
}

struct Clause {
    /// In thousandths.
    quality: u16,
    wildcards: usize,
    form: Option<Form>,
}

impl Clause {
    fn parse(text: &str, watch: bool) -> Option<Self> {
        let mut parts = text.split(';').map(|part| part.trim_matches(' '));
        let media = parts.next()?;
        let mut encoding = match media {
            JSON | "application/*" | "*/*" => Some(Encoding::Json),
            PROTOBUF => Some(Encoding::Protobuf),
            _ => None,
        };
        let mut quality = 1000;
        let mut kind = None;
        let mut group = None;
        let mut version = None;
        for parameter in parts {
            match parameter.split_once('=')? {
                ("q", value) => quality = parse_quality(value)?,
                ("as", value) => kind = Some(value),
                ("g", value) => group = Some(value),
                ("v", value) => version = Some(value),
                ("stream", "watch") if watch => {}
                _ => encoding = None,
            }
        }
        let projection = match (kind, group, version) {
            (None, None, None) => Some(Projection::Full),
            (Some(kind), Some("meta.k8s.io"), Some("v1")) if kind == partial(watch) => {
                Some(Projection::Metadata)
            }
            _ => None,
        };
        let form =
            encoding.zip(projection).map(|(encoding, projection)| Form { encoding, projection });
        Some(Self { quality, wildcards: media.matches('*').count(), form })
    }
}

fn parse_quality(text: &str) -> Option<u16> {
    let quality: f32 = text.parse().ok().filter(|_| text.len() <= "0.000".len())?;
    (0.001..=1.0).contains(&quality).then(|| (quality * 1000.0).round() as u16)
}

#[cfg(test)]
mod tests {
    use super::{Encoding::*, Projection::*, *};

    #[test]
    fn picks_what_the_apiserver_picks() {
        let partial = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        for (accept, builtin, expected) in [
            (String::new(), true, Some((Json, Full))),
            (format!("{PROTOBUF}, */*"), true, Some((Protobuf, Full))),
            (format!("*/*, {PROTOBUF}"), true, Some((Protobuf, Full))),
            (format!("{PROTOBUF};q=0.5,{JSON}"), true, Some((Json, Full))),
            (format!("{PROTOBUF},{JSON}"), false, Some((Json, Full))),
            (PROTOBUF.into(), false, None),
            (format!("{PROTOBUF}{partial},{JSON}"), false, Some((Protobuf, Metadata))),
            (format!("{JSON};as=Table;g=meta.k8s.io;v=v1,{JSON}"), true, None),
            (format!("{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1"), true, None),
            (format!("application/cbor,{JSON}"), true, None),
            (format!("{JSON};pretty=1"), true, None),
        ] {
            let form = Form::negotiate(&accept, builtin, false);
            assert_eq!(form.map(|form| (form.encoding, form.projection)), expected, "{accept}");
        }
    }
}
