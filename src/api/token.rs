//! Continue tokens, in the apiserver's format so that either side can serve the next page.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::Deserialize;

use super::Revision;

const FORMAT: &str = "meta.k8s.io/v1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContinueToken {
    pub revision: Revision,
    /// The first key of the next page, relative to the request's namespace.
    pub start: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WireToken {
    v: String,
    rv: i64,
    start: String,
}

impl ContinueToken {
    pub fn after(last_key: &str, revision: Revision) -> Self {
        Self { revision, start: format!("{last_key}\0") }
    }

    pub fn decode(text: &str) -> Option<Self> {
        let json = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
        // serde would also read a struct from an array.
        let wire: WireToken =
            serde_json::from_slice(&json).ok().filter(|_| json.starts_with(b"{"))?;
        // The watch cache of 1.34 writes a slash in front.
        let start = wire.start.strip_prefix('/').unwrap_or(&wire.start);
        let clean = start.split('/').all(|segment| !matches!(segment, "" | "." | ".."));
        // A negative revision means "the latest", which only the apiserver can serve.
        let revision = Revision::try_from(wire.rv).ok().filter(|revision| *revision > 0)?;
        (wire.v == FORMAT && clean).then(|| Self { revision, start: start.into() })
    }

    pub fn encode(&self) -> String {
        let start = serde_json::Value::from(self.start.as_str());
        let json = format!(r#"{{"v":"{FORMAT}","rv":{},"start":{start}}}"#, self.revision);
        BASE64_URL_SAFE_NO_PAD.encode(json)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(rv: i64, start: &str) -> String {
        BASE64_URL_SAFE_NO_PAD
            .encode(format!(r#"{{"v":"meta.k8s.io/v1","rv":{rv},"start":"{start}"}}"#))
    }

    #[test]
    fn speaks_the_apiservers_format() {
        let ours = ContinueToken::after("a-b/x", 232);
        assert_eq!(ours.encode(), token(232, r"a-b/x\u0000"));
        assert_eq!(ContinueToken::decode(&token(232, r"/a-b/x\u0000")), Some(ours));
    }

    #[test]
    fn refuses_tokens_that_climb_or_name_no_revision() {
        for (rv, start) in [(1, "../other/x"), (1, "a//b"), (1, ""), (0, "a"), (-1, "a")] {
            assert_eq!(ContinueToken::decode(&token(rv, start)), None, "{rv} {start}");
        }
    }
}
