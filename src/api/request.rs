//! What a request asks for, and whether we understand it in every part.

use std::{borrow::Cow, hash::Hash, sync::Arc};

use http::{HeaderMap, Method, Uri, header};

use super::{
    accept::{Form, accepts_gzip},
    fields,
    get::Get,
    options::{Options, Verb, is_false},
    resource::{Resource, is_dns_label, is_dns_subdomain},
};

/// Why a request was forwarded: the `detail` of its `Cache-Status`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr, strum::EnumIter,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Bypass {
    /// Not a list or a watch of a collection, nor a GET that shared an answer.
    Verb,
    Path,
    Upgrade,
    Parameter,
    Selector,
    /// A Table, YAML, CBOR or pretty-printed JSON.
    Accept,
    /// The cache policy leaves the resource out.
    Resource,
    /// Anonymous, or not reviewed.
    Unauthenticated,
    Impersonation,
    Denied,
    /// The mirror could not be filled, or was dropped.
    NoMirror,
    Stale,
    /// The revision is outside the mirror's history.
    Revision,
    /// A consistent list that is cheaper or quicker to forward than to prove fresh.
    Lone,
    NoProof,
    Observe,
    SwitchedOff,
}

/// What a request costs upstream, and how long it lasts.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr, strum::EnumIter,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Class {
    Get,
    List,
    Watch,
    Write,
    /// A read or write of one Lease. A late renewal loses an election.
    Lease,
    Health,
    /// Logs, proxied requests and upgrades, which last as long as the caller likes.
    Stream,
}

/// What the path of a read names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathShape {
    Collection,
    /// A collection after the legacy `watch/` prefix.
    WatchedCollection,
    /// One object after the legacy `watch/` prefix.
    WatchedObject,
}

/// A LIST or WATCH that a mirror could answer.
#[derive(Clone, Debug)]
pub struct Read {
    pub resource: Resource,
    pub namespace: Option<String>,
    pub shape: PathShape,
    pub options: Options,
    pub form: Form,
    pub gzip: bool,
}

impl Read {
    pub fn verb(&self) -> &'static str {
        match self.options.verb {
            Verb::List(_) => "list",
            Verb::Watch(_) => "watch",
        }
    }

    /// Equal for reads that are about the same objects.
    pub fn selection(&self) -> impl Hash {
        (&self.resource, &self.namespace, &self.options.labels, &self.options.fields)
    }

    /// The name that the apiserver gives its authorizer.
    pub fn name(&self) -> Option<&str> {
        // On a legacy path, the apiserver takes no name from the selector.
        if self.shape == PathShape::WatchedCollection {
            return None;
        }
        fields::required(&self.options.fields, "metadata.name")
            .filter(|name| !matches!(*name, "" | "." | "..") && !name.contains(['/', '%']))
    }
}

#[derive(Clone, Debug)]
pub struct Classified {
    pub class: Class,
    /// Its answer is one object, which is of no use in parts. Other subresources might stream.
    pub for_object: bool,
    pub read: Result<Arc<Read>, Bypass>,
    pub get: Option<Arc<Get>>,
    pub info: OwnedRequestInfo,
}

pub fn classify(method: &Method, uri: &Uri, headers: &HeaderMap) -> Classified {
    // The class follows the apiserver's lenient reading, so that no spelling makes a list cheap.
    let decoded = decoded_path(uri);
    let path = ResourcePath::parse(&decoded);
    let watches = asks_to_watch(uri);
    let upgrade = headers.contains_key(header::UPGRADE);
    let class = match class_of(method, &decoded, path.as_ref(), watches) {
        Class::List => Class::List,
        _ if upgrade => Class::Stream,
        class => class,
    };
    let for_object = matches!(class, Class::Get | Class::Write | Class::Lease)
        && path.as_ref().is_some_and(|path| matches!(path.subresource, None | Some("status")));
    let info = RequestInfo::of_parsed(method, &decoded, path.as_ref(), watches).into();
    let get = match &path {
        Some(path) if for_object && method == Method::GET => path.get(uri, headers).map(Arc::new),
        _ => None,
    };
    let read = match path {
        _ if upgrade => Err(Bypass::Upgrade),
        Some(path) if method == Method::GET && matches!(class, Class::List | Class::Watch) => {
            path.read(uri, headers).map(Arc::new)
        }
        _ => Err(Bypass::Verb),
    };
    Classified { class, for_object, read, get, info }
}

/// A request as RBAC sees it. What the path does not name is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequestInfo<'a> {
    pub verb: &'static str,
    pub api_group: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
}

/// A [`RequestInfo`] that travels with its request, so that no later step parses the path again.
#[derive(Clone, Debug)]
pub struct OwnedRequestInfo {
    verb: &'static str,
    api_group: Box<str>,
    resource: Box<str>,
    subresource: Box<str>,
    namespace: Box<str>,
}

impl OwnedRequestInfo {
    pub fn get(&self) -> RequestInfo<'_> {
        let Self { verb, api_group, resource, subresource, namespace } = self;
        RequestInfo { verb, api_group, resource, subresource, namespace }
    }
}

impl From<RequestInfo<'_>> for OwnedRequestInfo {
    fn from(info: RequestInfo<'_>) -> Self {
        Self {
            verb: info.verb,
            api_group: info.api_group.into(),
            resource: info.resource.into(),
            subresource: info.subresource.into(),
            namespace: info.namespace.into(),
        }
    }
}

/// The path that the apiserver routes by.
pub fn decoded_path(uri: &Uri) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy()
}

impl<'a> RequestInfo<'a> {
    /// `path` is the [`decoded_path`] of `uri`.
    pub fn of(method: &Method, uri: &Uri, path: &'a str) -> Self {
        let parsed = ResourcePath::parse(path);
        Self::of_parsed(method, path, parsed.as_ref(), asks_to_watch(uri))
    }

    fn of_parsed(
        method: &Method,
        path: &str,
        parsed: Option<&ResourcePath<'a>>,
        watches: bool,
    ) -> Self {
        let verb = match *method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if parsed.is_some_and(|path| path.name.is_none()) => "deletecollection",
            Method::DELETE => "delete",
            _ => match class_of(&Method::GET, path, parsed, watches) {
                Class::List => "list",
                Class::Watch => "watch",
                _ => "get",
            },
        };
        let Some(path) = parsed else { return Self { verb, ..Self::default() } };
        // To RBAC, a namespace is inside itself.
        let itself = path.name.filter(|_| (path.group, path.plural) == ("", "namespaces"));
        Self {
            verb,
            api_group: path.group,
            resource: path.plural,
            subresource: path.subresource.unwrap_or_default(),
            namespace: path.namespace.or(itself).unwrap_or_default(),
        }
    }

    /// As a rule would name it, without the subresource.
    pub fn resource_name(&self) -> String {
        match self.api_group {
            "" => self.resource.into(),
            group => format!("{}.{group}", self.resource),
        }
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.verb, "get" | "list" | "watch")
    }
}

pub fn user_agent(headers: &HeaderMap) -> &[u8] {
    headers.get(header::USER_AGENT).map(|agent| agent.as_bytes()).unwrap_or_default()
}

fn asks_to_watch(uri: &Uri) -> bool {
    is_switched_on(uri, "watch")
}

/// Whether a watch asks for initial events that end in a bookmark, whatever else its query says. Other
/// watches may bring every object too, but only some apiservers mark where those end.
pub fn asks_for_a_streaming_list(uri: &Uri) -> bool {
    is_switched_on(uri, "sendInitialEvents") && is_switched_on(uri, "allowWatchBookmarks")
}

fn is_switched_on(uri: &Uri, parameter: &str) -> bool {
    let mut pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    pairs.find(|(key, _)| key == parameter).is_some_and(|(_, value)| !is_false(&value))
}

fn class_of(method: &Method, text: &str, path: Option<&ResourcePath<'_>>, watches: bool) -> Class {
    let reads = matches!(*method, Method::GET | Method::HEAD);
    let Some(path) = path else {
        return match text.split('/').nth(1) {
            _ if !reads => Class::Write,
            Some("healthz" | "livez" | "readyz") => Class::Health,
            _ => Class::Get,
        };
    };
    let lease = (path.group, path.plural) == ("coordination.k8s.io", "leases");
    match (path.name, path.subresource) {
        (_, Some("log" | "proxy" | "exec" | "attach" | "portforward")) => Class::Stream,
        _ if reads && path.legacy_watch => Class::Watch,
        (Some(_), _) if lease => Class::Lease,
        (None, _) if lease && method == Method::POST => Class::Lease,
        _ if !reads => Class::Write,
        (Some(_), _) => Class::Get,
        (None, _) if watches => Class::Watch,
        (None, _) => Class::List,
    }
}

/// `/api/V/REST` or `/apis/G/V/REST`, where REST is
/// `[watch/][namespaces/NS/]RESOURCE[/NAME[/SUBRESOURCE...]]`.
struct ResourcePath<'a> {
    group: &'a str,
    version: &'a str,
    legacy_watch: bool,
    namespace: Option<&'a str>,
    plural: &'a str,
    name: Option<&'a str>,
    subresource: Option<&'a str>,
}

impl<'a> ResourcePath<'a> {
    fn parse(path: &'a str) -> Option<Self> {
        let mut segments = Vec::with_capacity(10);
        segments.extend(path.trim_matches('/').splitn(10, '/'));
        let (group, version, rest) = match segments.as_slice() {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] => (*group, *version, rest),
            _ => return None,
        };
        let (legacy_watch, rest) = match rest {
            ["watch", rest @ ..] => (true, rest),
            _ => (false, rest),
        };
        let (namespace, rest) = match rest {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize", ..] => (None, rest),
            ["namespaces", namespace, rest @ ..] => (Some(*namespace), rest),
            _ => (None, rest),
        };
        let name = rest.get(1).copied();
        let subresource = rest.get(2).copied();
        Some(Self {
            group,
            version,
            legacy_watch,
            namespace,
            plural: rest.first()?,
            name,
            subresource,
        })
    }

    fn read(&self, uri: &Uri, headers: &HeaderMap) -> Result<Read, Bypass> {
        let resource = Resource::new(self.group, self.version, self.plural);
        // The apiserver takes the name of a namespace for the request's namespace too.
        let is_one_namespace = self.plural == "namespaces" && self.name.is_some();
        if !self.is_canonical(&resource, uri) || is_one_namespace {
            return Err(Bypass::Path);
        }
        let query = uri.query().unwrap_or_default();
        let shape = self.shape();
        let options = match shape {
            PathShape::Collection => Options::parse(query)?,
            _ => Options::parse_legacy_watch(query, self.name)?,
        };
        let watch = matches!(options.verb, Verb::Watch(_));
        let accept = headers.get(header::ACCEPT).map_or(Ok(""), |accept| accept.to_str());
        let form =
            accept.ok().and_then(|accept| Form::negotiate(accept, resource.is_builtin(), watch));
        let form = form.ok_or(Bypass::Accept)?;
        let pretty = !watch && options.pretty.unwrap_or_else(|| is_browser(headers));
        if form.needs_the_apiserver(&resource, pretty) {
            return Err(Bypass::Accept);
        }
        let namespace = self.namespace.map(Into::into);
        Ok(Read { resource, namespace, shape, options, form, gzip: accepts_gzip(headers) })
    }

    fn get(&self, uri: &Uri, headers: &HeaderMap) -> Option<Get> {
        let resource = Resource::new(self.group, self.version, self.plural);
        if !self.is_canonical(&resource, uri) {
            return None;
        }
        Get::parse(resource, self.namespace, self.name?, uri, headers)
    }

    fn is_canonical(&self, resource: &Resource, uri: &Uri) -> bool {
        (self.group.is_empty() || is_dns_subdomain(self.group))
            && [self.version, self.plural].into_iter().chain(self.namespace).all(is_dns_label)
            && self.plural != "proxy"
            && self.name.is_none_or(is_dns_subdomain)
            && self.canonical_text(resource) == uri.path()
    }

    fn shape(&self) -> PathShape {
        match self.name {
            _ if !self.legacy_watch => PathShape::Collection,
            None => PathShape::WatchedCollection,
            Some(_) => PathShape::WatchedObject,
        }
    }

    /// The only spelling of this path that a mirror answers. It never has a subresource.
    fn canonical_text(&self, resource: &Resource) -> String {
        let mut text = resource.path(self.namespace);
        if self.legacy_watch {
            text.insert_str(resource.discovery_path().len(), "/watch");
        }
        if let Some(name) = self.name {
            text.push('/');
            text.push_str(name);
        }
        text
    }
}

/// The apiserver pretty-prints for these unless told not to.
pub(super) fn is_browser(headers: &HeaderMap) -> bool {
    let agent = user_agent(headers);
    ["curl", "Wget", "Mozilla/5.0"].iter().any(|prefix| agent.starts_with(prefix.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(uri: &str) -> Classified {
        classify(&Method::GET, &uri.parse().unwrap(), &HeaderMap::new())
    }

    #[test]
    fn only_canonical_collections_are_reads() {
        for (uri, class, bypass) in [
            ("/api/v1/pods", Class::List, None),
            ("/api/v1/namespaces", Class::List, None),
            ("/apis/a.io/v1/namespaces/a/ws?watch", Class::Watch, None),
            ("/api/v1/namespaces/a", Class::Get, Some(Bypass::Verb)),
            ("/api/v1/namespaces/a/status", Class::Get, Some(Bypass::Verb)),
            ("/api/v1/nodes/x?watch=1", Class::Get, Some(Bypass::Verb)),
            ("/api/v1/pods/../secrets", Class::Get, Some(Bypass::Verb)),
            ("/api/v1/namespaces/a%2Fpods", Class::List, Some(Bypass::Path)),
            ("/api/v1/namespaces//pods", Class::List, Some(Bypass::Path)),
            ("/api/v1/pods/", Class::List, Some(Bypass::Path)),
            ("/apis//v1/pods", Class::List, Some(Bypass::Path)),
            ("/api/v1/watch/pods", Class::Watch, None),
            ("/api/v1/watch/namespaces?watch=false", Class::Watch, None),
            ("/apis/a.io/v1/watch/namespaces/a/ws/x.y", Class::Watch, None),
            ("/api/v1/watch/pods/", Class::Watch, Some(Bypass::Path)),
            ("/api/v1/watch/nodes/..", Class::Watch, Some(Bypass::Path)),
            ("/api/v1/watch/nodes/x/status", Class::Watch, Some(Bypass::Path)),
            ("/api/v1/watch/namespaces/a", Class::Watch, Some(Bypass::Path)),
            ("/api/v1/watch/nodes/x?fieldSelector=a=b", Class::Watch, Some(Bypass::Selector)),
            (
                "/api/v1/watch/pods?sendInitialEvents=true&resourceVersionMatch=NotOlderThan",
                Class::Watch,
                Some(Bypass::Parameter),
            ),
            ("/api/v1/namespaces/a/pods/x/log", Class::Stream, Some(Bypass::Verb)),
            (
                "/apis/coordination.k8s.io/v1/namespaces/a/leases/x",
                Class::Lease,
                Some(Bypass::Verb),
            ),
            ("/apis/a.io/v1", Class::Get, Some(Bypass::Verb)),
            ("/readyz/etcd", Class::Health, Some(Bypass::Verb)),
        ] {
            let classified = get(uri);
            assert_eq!((classified.class, classified.read.err()), (class, bypass), "{uri}");
        }
    }

    #[test]
    fn verbs_and_names_are_those_of_rbac() {
        for (request, expected) in [
            ("GET /api/v1/namespaces/a/pods", "list  pods  a"),
            ("GET /api/v1/%70ods/?watch=1", "watch  pods  "),
            ("GET /api/v1/watch/nodes/x", "watch  nodes  "),
            ("GET /api/v1/namespaces/a", "get  namespaces  a"),
            ("POST /api/v1/namespaces/a/pods/x/exec", "create  pods exec a"),
            ("PUT /apis/coordination.k8s.io/v1/leases/x", "update coordination.k8s.io leases  "),
            ("DELETE /apis/a.io/v1/ws", "deletecollection a.io ws  "),
            ("DELETE /apis/a.io/v1/ws/x", "delete a.io ws  "),
            ("HEAD /version", "get    "),
        ] {
            let (method, uri) = request.split_once(' ').unwrap();
            let classified =
                classify(&method.parse().unwrap(), &uri.parse().unwrap(), &HeaderMap::new());
            let RequestInfo { verb, api_group, resource, subresource, namespace } =
                classified.info.get();
            assert_eq!([verb, api_group, resource, subresource, namespace].join(" "), expected);
        }
    }

    #[test]
    fn nothing_that_might_stream_is_for_an_object() {
        for uri in ["/api/v1/nodes/x", "/api/v1/nodes/x/status", "/apis/a.io/v1/namespaces/a/ws/x"]
        {
            assert!(get(uri).for_object, "{uri}");
        }
        for uri in
            ["/api/v1/nodes?watch=1", "/api/v1/watch/nodes/x", "/apis/a.io/v1/ws/x/tail", "/logs/x"]
        {
            assert!(!get(uri).for_object, "{uri}");
        }
    }

    #[test]
    fn a_legacy_watch_is_authorised_by_its_path_alone() {
        let read = |path| get(&format!("/api/v1/watch/{path}")).read.unwrap();
        let selected = read("nodes?fieldSelector=metadata.name=x&labelSelector=a");
        assert_eq!((selected.verb(), selected.name()), ("watch", None));
        let options = &selected.options;
        assert_eq!((options.fields.len(), options.labels.len()), (1, 1));
        assert_eq!((&*options.field_selector, &*options.label_selector), ("", ""));

        let named = read("nodes/x");
        assert_eq!(named.name(), Some("x"));
        assert_eq!(named.options.fields, options.fields);
        assert_eq!(read("nodes/x?fieldSelector=a=b,metadata.name=x").name(), Some("x"));
    }

    #[test]
    fn the_authorised_name_is_the_first_in_sorted_order() {
        let name = |selector| {
            let read = get(&format!("/api/v1/nodes?fieldSelector={selector}")).read.unwrap();
            read.name().map(String::from)
        };
        assert_eq!(name("metadata.name=y,metadata.name=x").as_deref(), Some("x"));
        assert_eq!(name("metadata.name!=x"), None);
        assert_eq!(name("metadata.name=.."), None);
    }
}
