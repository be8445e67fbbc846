//! A GET of one object that we understand in every part.

use http::{HeaderMap, HeaderValue, Uri, header};

use super::{
    accept::{Form, accepts_gzip},
    options::{Freshness, GetOptions},
    request::is_browser,
    resource::Resource,
};

/// A longer target and `Accept` are forwarded, because they are kept beside an answer.
const MAX_VARIANT_BYTES: usize = 2048;

#[derive(Clone, Debug)]
pub struct Get {
    pub resource: Resource,
    pub namespace: Option<String>,
    pub name: String,
    pub freshness: Freshness,
    /// `None` if only the apiserver can write the answer, as with a Table.
    pub form: Option<Form>,
    pub variant: Variant,
}

/// All of a GET that its answer depends on. The apiserver gives the same bytes to every caller who
/// may have them, and who asks for an equal variant at the same moment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    target: Box<str>,
    accept: Box<str>,
    gzip: bool,
    pretty: bool,
}

impl Get {
    /// The other arguments are the parts of the path of `uri`.
    pub(super) fn parse(
        resource: Resource,
        namespace: Option<&str>,
        name: &str,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Option<Self> {
        let options = GetOptions::parse(uri.query().unwrap_or_default())?;
        let accept = headers.get(header::ACCEPT).map_or(Ok(""), HeaderValue::to_str).ok()?;
        // The apiserver would find `gzip` even beside bytes that we cannot read.
        headers.get(header::ACCEPT_ENCODING).map_or(Ok(""), HeaderValue::to_str).ok()?;
        let variant = Variant {
            target: uri.path_and_query()?.as_str().into(),
            accept: accept.into(),
            gzip: accepts_gzip(headers),
            pretty: options.pretty.unwrap_or_else(|| is_browser(headers)),
        };
        if variant.bytes() > MAX_VARIANT_BYTES {
            return None;
        }
        let form = Form::of_one_object(accept, resource.is_builtin())
            .filter(|form| !form.needs_the_apiserver(&resource, variant.pretty));
        Some(Self {
            resource,
            namespace: namespace.map(Into::into),
            name: name.into(),
            freshness: options.freshness,
            form,
            variant,
        })
    }

    /// Whether a mirror could answer it, if there is one.
    pub fn suits_a_mirror(&self) -> bool {
        self.freshness != Freshness::MostRecent && self.form.is_some()
    }
}

impl Variant {
    pub fn bytes(&self) -> usize {
        self.target.len() + self.accept.len()
    }
}

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;
    use crate::api::request::classify;

    fn get(uri: &str, headers: &[(&'static str, &str)]) -> Option<Get> {
        let headers = headers.iter().map(|(name, value)| {
            (name.parse().unwrap(), HeaderValue::from_bytes(value.as_bytes()).unwrap())
        });
        let classified =
            classify(&Method::GET, &uri.parse().unwrap(), &HeaderMap::from_iter(headers));
        classified.get.as_deref().cloned()
    }

    #[test]
    fn only_a_plain_get_of_one_object_is_understood() {
        for (uri, freshness) in [
            ("/api/v1/nodes/a", Some(Freshness::MostRecent)),
            ("/api/v1/namespaces/a?resourceVersion=", Some(Freshness::MostRecent)),
            ("/api/v1/namespaces/a/pods/b?resourceVersion=0&timeout=5s", Some(Freshness::Any)),
            ("/apis/a.io/v1/ws/b?resourceVersion=7", Some(Freshness::NotOlderThan(7))),
            ("/api/v1/nodes/a?resourceVersion=07", None),
            ("/api/v1/nodes/a?watch=1", None),
            ("/api/v1/nodes/a?timeout=soon", None),
            ("/api/v1/nodes/a/status", None),
            ("/api/v1/nodes/a/", None),
            ("/api/v1/nodes/%61", None),
            ("/api/v1/proxy/a", None),
            ("/api/v1/watch/nodes/a", None),
            ("/api/v1/nodes", None),
        ] {
            assert_eq!(get(uri, &[]).map(|get| get.freshness), freshness, "{uri}");
        }
        assert!(get("/api/v1/nodes/a", &[("accept-encoding", "gzip, é")]).is_none());
        assert!(get("/api/v1/nodes/a", &[("upgrade", "websocket")]).is_none());
        assert!(get("/api/v1/nodes/a", &[("accept", &"a".repeat(MAX_VARIANT_BYTES))]).is_none());
    }

    #[test]
    fn whatever_changes_the_bytes_of_an_answer_changes_the_variant() {
        let variant = |header| get("/api/v1/nodes/a", &[header]).unwrap().variant;
        let plain = variant(("user-agent", "agent"));
        assert_eq!(plain, variant(("user-agent", "other")));
        for header in
            [("user-agent", "curl/8"), ("accept", "application/yaml"), ("accept-encoding", "gzip")]
        {
            assert_ne!(plain, variant(header));
        }
    }
}
