//! Random writes, and random requests that know how they should be served.

use std::{collections::HashSet, ops::RangeInclusive, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{
    Client, ControlPlane, Crd, PROTOBUF,
    fixtures::{named, pod, revision},
};

/// Their order as keys differs from their order as names.
const NAMESPACES: [&str; 3] = ["a", "a-b", "a0"];
const NAMES: [&str; 5] = ["x", "x-y", "x0", "y", "z"];

const LABELS: [&str; 16] = [
    "k",
    "!k",
    "k=5",
    "k==a",
    "k!=5",
    "k=",
    "k in (5,a)",
    "k notin (a)",
    "k in ()",
    "k in(5,)",
    "k>4",
    "k<06",
    " in in (x)",
    "a.io/j=in",
    "k,a.io/j",
    "k in (5,,a),!in",
];
const BAD_LABELS: [&str; 9] =
    ["k,", ",k", "!k=5", "k>=5", "k>a", "k=-a", "k IN (5)", "k in (5 6)", "a/b/c"];
const BAD_FIELDS: [&str; 4] =
    ["spec.unknown=1", "metadata.name", "metadata.name=a=b", r"metadata.name=\x"];

#[derive(Clone, Debug)]
pub struct Case {
    pub uri: String,
    /// The same, without a revision.
    pub later_pages: String,
    pub accept: String,
    pub coding: &'static str,
    pub hit: bool,
    /// Whether the body is a list or a stream of events that the harness can read.
    pub comparable: bool,
    /// The metadata of a custom resource has its keys in another order than the apiserver's.
    pub reordered: bool,
    pub selects: bool,
    pub revisions: RangeInclusive<u64>,
}

struct Kind {
    root: String,
    plural: &'static str,
    namespaced: bool,
    crd: Option<Crd>,
    /// Field selectors that every version accepts, and those that 1.30 does not.
    fields: &'static [&'static str],
    newer_fields: &'static [&'static str],
    /// Revisions of the resource since its mirrors were filled.
    history: Vec<u64>,
}

impl Kind {
    fn path(&self, namespace: Option<&str>) -> String {
        format!(
            "{}{}/{}",
            self.root,
            namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default(),
            self.plural
        )
    }
}

pub struct Generator {
    pub rng: Rng,
    /// Of the last write.
    pub revision: u64,
    admin: Client,
    proxy: Client,
    kinds: Vec<Kind>,
    existing: HashSet<String>,
    minor_version: u32,
    streams: bool,
}

impl Generator {
    pub async fn new(plane: &ControlPlane, proxy: &Client, seed: u64) -> Self {
        let builtin = |plural, namespaced, fields, newer_fields| Kind {
            root: "/api/v1".into(),
            plural,
            namespaced,
            crd: None,
            fields,
            newer_fields,
            history: Vec::new(),
        };
        let pods = &[
            "spec.nodeName=n1",
            "spec.host=n2",
            "spec.nodeName=",
            "spec.nodeName!=n1,status.phase!=Failed",
            "spec.hostNetwork=true",
            "spec.hostNetwork=false",
            "status.phase=Running",
            "status.podIP=10.0.0.1",
            "status.podIPs=",
            "spec.restartPolicy=Always",
            "spec.schedulerName==default-scheduler",
            "spec.serviceAccountName=",
            "status.nominatedNodeName=",
        ];
        let mut kinds = vec![
            builtin("pods", true, &pods[..], &[][..]),
            builtin("nodes", false, &["spec.unschedulable=true", "spec.unschedulable!=True"], &[]),
            builtin("services", true, &[], &["spec.clusterIP!=None", "spec.type=ClusterIP"]),
            builtin("endpoints", true, &[], &[]),
        ];
        for namespaced in [true, false] {
            let (crd, fields) = (
                plane.crd(namespaced).await,
                &[r"spec.color=r\,e\=d", "spec.size=7", "spec.on=false", "spec.on=", "spec.size!="],
            );
            kinds.push(Kind {
                root: format!("/apis/{}/v1", crd.group),
                crd: Some(crd),
                ..builtin("widgets", namespaced, &[], fields)
            });
        }
        let admin = plane.admin();
        for namespace in NAMESPACES {
            admin.create("/api/v1/namespaces", named(namespace)).await;
        }
        let metadata = format!("{PROTOBUF};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
        for (kind, accept) in kinds.iter().flat_map(|kind| [(kind, "*/*"), (kind, &*metadata)]) {
            proxy.accept(accept).get(&kind.path(None)).await.hit();
        }
        let streams = plane.streams_lists("the comparison of streaming lists");
        let (rng, proxy, existing) = (Rng::with_seed(seed), proxy.clone(), HashSet::new());
        let mut generator = Self {
            rng,
            revision: 0,
            admin,
            proxy,
            kinds,
            existing,
            minor_version: plane.minor_version,
            streams,
        };
        while generator.kinds.iter().any(|kind| kind.history.is_empty()) {
            generator.write(40).await;
        }
        generator
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.rng.choice(choices).unwrap().clone()
    }

    fn rarely(&mut self) -> bool {
        self.rng.u8(..20) == 0
    }

    pub async fn write(&mut self, count: usize) {
        for _ in 0..count {
            let at = self.rng.usize(..self.kinds.len());
            let (namespace, name) = (self.pick(&NAMESPACES), self.pick(&NAMES));
            let mut labels = json!({ "k": self.pick(&[None, Some(""), Some("5"), Some("a")]), "in": self.pick(&[None, Some("x")]), "a.io/j": self.pick(&[None, Some("in")]) });
            let note = format!(
                "<\u{2028}é>{}{}",
                self.rng.u32(..),
                "x".repeat(self.pick(&[0, 100, 90_000]))
            );
            let spec = json!({ "color": self.pick(&[None, Some("r,e=d")]), "size": self.pick(&[None, Some(7)]), "on": self.pick(&[None, Some(false)]) });
            let (node, flag, action) =
                (self.pick(&["", "n1", "n2"]), self.rng.bool(), self.rng.u8(..6));

            let kind = &self.kinds[at];
            // Deleting a Service also deletes the Endpoints of its name.
            let name = &*format!("{name}{}", if kind.plural == "endpoints" { "e" } else { "" });
            let collection = kind.path(kind.namespaced.then_some(namespace));
            let path = format!("{collection}/{name}");
            let mut metadata =
                json!({ "name": name, "labels": labels, "annotations": { "note": note } });
            let written = if self.existing.insert(path.clone()) {
                labels.as_object_mut().unwrap().retain(|_, value| !value.is_null());
                metadata["labels"] = labels;
                let mut object = match kind.plural {
                    "pods" => merged(pod(name, node), "hostNetwork", flag.into()),
                    "services" => {
                        json!({ "spec": { "clusterIP": if flag { "None" } else { "" }, "ports": [{ "port": 80 }] } })
                    }
                    _ => {
                        kind.crd.as_ref().map_or(json!({}), |crd| crd.object(name, json!({}), spec))
                    }
                };
                object["metadata"] = metadata;
                self.admin.create(&collection, object).await
            } else if action == 0 {
                self.admin.delete(&path).await;
                self.existing.remove(&path);
                // Every revision in the history is that of a write that both caches will see.
                self.admin.create(&collection, Self::marker(kind, self.revision)).await
            } else if action == 1 && kind.plural == "pods" {
                let status = json!({ "phase": if flag { "Running" } else { "Pending" }, "podIP": "10.0.0.1", "message": note.len().to_string() + &self.revision.to_string() });
                self.admin.patch(&format!("{path}/status"), json!({ "status": status })).await
            } else {
                let spec = if kind.crd.is_some() {
                    spec
                } else if kind.plural == "nodes" {
                    json!({ "unschedulable": flag })
                } else {
                    json!({})
                };
                let patch = if kind.plural == "endpoints" {
                    json!({ "metadata": metadata })
                } else {
                    json!({ "metadata": metadata, "spec": spec })
                };
                self.admin.patch(&path, patch).await
            };
            self.revision = revision(&written);
            self.kinds[at].history.push(self.revision);
        }
    }

    fn marker(kind: &Kind, number: u64) -> Value {
        let name = format!("m{number}");
        match kind.plural {
            "pods" => pod(&name, ""),
            "services" => json!({ "metadata": { "name": name }, "spec": { "clusterIP": "None" } }),
            _ => kind.crd.as_ref().map_or(named(&name), |crd| crd.plain(&name)),
        }
    }

    /// A request without its revision, the kind's latest revision, and an earlier one.
    async fn base(&mut self, watch: bool) -> (Case, u64, u64) {
        let at = self.rng.usize(..self.kinds.len());
        let Kind { namespaced, fields, newer_fields, .. } = self.kinds[at];
        let (custom, mut hit, mut query) =
            (self.kinds[at].crd.is_some(), true, form_urlencoded::Serializer::new(String::new()));
        let namespace =
            (namespaced && self.rng.bool()).then(|| self.pick(&["a", "a-b", "a0", "absent"]));
        let mut own_field = false;
        let (labelled, fielded) = (self.rng.bool(), self.rng.u8(..5) < 2);
        if labelled {
            hit = !self.rarely();
            query.append_pair(
                "labelSelector",
                if hit { self.pick(&LABELS) } else { self.pick(&BAD_LABELS) },
            );
        }
        if fielded {
            let common =
                ["metadata.name=x", "metadata.name!=x", "=", "metadata.name=y,metadata.name=x"];
            let scoped = if namespaced {
                &["metadata.namespace=a", "metadata.namespace!=a"][..]
            } else {
                &[]
            };
            let field = if self.rarely() {
                self.pick(&BAD_FIELDS)
            } else {
                self.pick(&[&common, scoped, fields, newer_fields].concat())
            };
            hit &= !BAD_FIELDS.contains(&field)
                && (self.minor_version > 30 || !newer_fields.contains(&field));
            own_field = custom && newer_fields.contains(&field);
            query.append_pair("fieldSelector", field);
        }
        if self.rarely() {
            query.append_pair("unheardOf", "1");
            hit = false;
        }

        let partial = format!(
            ";as=PartialObjectMetadata{};g=meta.k8s.io;v=v1",
            if watch { "" } else { "List" }
        );
        let (accept, comparable) = match self.rng.u8(..20) {
            0..5 => (self.pick(&["application/json", "*/*"]).into(), true),
            5..11 => (format!("{PROTOBUF}, application/json"), true),
            11..14 => (format!("application/json{partial},application/json"), true),
            14..17 => (format!("{PROTOBUF}{partial},application/json{partial}"), true),
            17 => (PROTOBUF.into(), !custom),
            18 => ("application/json;as=Table;g=meta.k8s.io;v=v1".into(), false),
            _ => ("application/yaml".into(), false),
        };

        // A mirror of only the metadata cannot see the fields of a custom resource.
        hit &= !(own_field && accept.starts_with(&format!("{PROTOBUF};")));

        // A read at "any" revision is comparable once both caches have the last write.
        let history = self.kinds[at].history.clone();
        let (latest, earlier) =
            (*history.last().unwrap(), self.pick(&history[history.len().saturating_sub(20)..]));
        let sync =
            format!("{}?resourceVersion={latest}&labelSelector=none", self.kinds[at].path(None));
        for accept in
            ["*/*", &format!("{PROTOBUF};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1")]
        {
            while self
                .proxy
                .accept(accept)
                .get(&sync.replace(&format!("={latest}&"), "=0&"))
                .await
                .hit()
                .revision
                < latest
            {}
        }
        self.admin.get(&sync).await.ok();

        let uri = format!("{}?{}", self.kinds[at].path(namespace), query.finish());
        let case = Case {
            later_pages: uri.clone(),
            uri,
            reordered: custom && accept.starts_with("application/json;as=Partial"),
            accept,
            coding: self.pick(&["gzip", "identity"]),
            hit: hit && comparable,
            comparable,
            selects: labelled || fielded,
            revisions: latest..=u64::MAX,
        };
        (case, latest, earlier)
    }

    /// One row of the table of resourceVersion semantics.
    pub async fn list(&mut self) -> Case {
        let (mut case, _, n) = self.base(false).await;
        let limit = self.pick(&[None, None, Some(1), Some(2), Some(500), Some(-1)]);
        let (mut paged, named) = (limit > Some(0), case.uri.contains("metadata.name%3D"));
        let row = match self.rng.u8(..16) {
            0..5 => String::new(),
            5..8 => {
                paged = false;
                self.pick(&[
                    "&resourceVersion=0",
                    "&resourceVersion=0&resourceVersionMatch=NotOlderThan",
                ])
                .into()
            }
            8..10 => format!("&resourceVersion={n}&resourceVersionMatch=NotOlderThan"),
            row @ 10..14 => {
                if paged && named {
                    (case.hit, case.revisions) = (false, n..=u64::MAX);
                } else if row >= 12 || paged {
                    case.revisions = n..=n;
                }
                format!(
                    "&resourceVersion={n}{}",
                    if row >= 12 { "&resourceVersionMatch=Exact" } else { "" }
                )
            }
            _ => {
                case.hit = false;
                let token = "eyJ2IjoibWV0YS5rOHMuaW8vdjEiLCJydiI6MSwic3RhcnQiOiJhIn0";
                self.pick(&[
                    "&resourceVersionMatch=NotOlderThan".into(),
                    "&resourceVersion=0&resourceVersionMatch=Exact".into(),
                    format!("&resourceVersion={n}&resourceVersionMatch=Other"),
                    "&resourceVersion=x".into(),
                    "&sendInitialEvents=true".into(),
                    "&continue=junk".into(),
                    format!("&continue={token}&resourceVersion={n}"),
                    format!(
                        "&continue={token}&resourceVersion=0&resourceVersionMatch=NotOlderThan"
                    ),
                ])
            }
        };
        // The apiserver's own later pages of such a list are wrong, so ours are not compared with them.
        let narrowed =
            case.uri.contains("metadata.namespace%3D") && !case.uri.contains("/namespaces/");
        case.hit &= !(paged && narrowed);
        let limit = limit
            .map(|limit| {
                format!("&limit={}", if limit > 0 && (narrowed || named) { 500 } else { limit })
            })
            .unwrap_or_default();
        case.later_pages += &limit;
        case.uri = format!("{}{row}", case.later_pages);
        case
    }

    pub async fn watch(&mut self, lifetime: Duration) -> Case {
        let (mut case, _, n) = self.base(true).await;
        let revision = self.pick(&[
            String::new(),
            "&resourceVersion=0".into(),
            format!("&resourceVersion={n}"),
            format!("&resourceVersion={n}"),
        ]);
        let initial = match self.rng.u8(..12) {
            0..6 => "",
            6..9 => "&sendInitialEvents=true&resourceVersionMatch=NotOlderThan",
            9..11 => "&sendInitialEvents=false&resourceVersionMatch=NotOlderThan",
            _ => self.pick(&["&sendInitialEvents=true", "&resourceVersionMatch=NotOlderThan"]),
        };
        case.hit &= initial.is_empty() || (self.streams && initial.matches('&').count() == 2);
        case.uri += &format!(
            "{revision}{initial}&allowWatchBookmarks={}&timeoutSeconds={}",
            self.rng.bool(),
            lifetime.as_secs()
        );
        case
    }

    /// A watch by a legacy `watch/` path. Unlike [`Self::watch`], its URI is complete.
    pub async fn legacy_watch(&mut self, lifetime: Duration) -> Case {
        let (mut case, _, n) = self.base(true).await;
        let (path, selectors) = case.uri.split_once('?').unwrap();
        let mut path = path.replacen("/v1/", "/v1/watch/", 1);
        let can_name = path.contains("/namespaces/") || path.ends_with("/nodes");
        if can_name && !selectors.contains("fieldSelector") && self.rng.bool() {
            path += "/x";
        }
        let revision = self.pick(&[String::new(), "0".into(), n.to_string()]);
        let watch = self.pick(&["", "", "&watch=false", "&watch=true"]);
        let mut initial = "";
        if self.rng.u8(..5) == 0 {
            initial = "&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
            case.hit &= self.streams && watch == "&watch=true";
        }
        case.uri = format!(
            "{path}?{selectors}&resourceVersion={revision}{watch}{initial}\
             &allowWatchBookmarks={}&timeoutSeconds={}",
            self.rng.bool(),
            lifetime.as_secs()
        );
        case
    }
}

fn merged(mut object: Value, key: &str, value: Value) -> Value {
    object["spec"][key] = value;
    object
}
