//! The requests of CNI agents, as their source code makes them, on small CRDs of the same shape.

use serde_json::json;

use super::{
    Client, ControlPlane, Crd, PROTOBUF, Reply, Watch,
    fixtures::{CRDS, named, pod},
    unique,
};

pub const CALICO: &str = "crd.projectcalico.org";
pub const CILIUM: &str = "cilium.io";
const NOT_HEADLESS: &str = "labelSelector=%21service.kubernetes.io%2Fheadless%2C%21service.kubernetes.io%2Fservice-proxy-name";

const CALICO_KINDS: [&str; 8] = [
    "blockaffinities",
    "clusterinformations",
    "felixconfigurations",
    "ipamblocks",
    "ipamconfigs",
    "ipamhandles",
    "ippools",
    "ipreservations",
];
const CILIUM_KINDS: [&str; 3] = ["ciliumendpoints", "ciliumidentities", "ciliumnodes"];

pub fn crd(group: &str, plural: &str) -> Crd {
    Crd::new(group, plural, &format!("Of{plural}"), plural == "ciliumendpoints")
}

/// The CRDs of both, and a node `n` with one block of addresses.
pub async fn install(plane: &ControlPlane) {
    let admin = plane.admin();
    let crds = CALICO_KINDS
        .map(|plural| crd(CALICO, plural))
        .into_iter()
        .chain(CILIUM_KINDS.map(|plural| crd(CILIUM, plural)));
    futures_util::future::join_all(
        crds.map(async |crd| crd.install(&admin, crd.definition()).await),
    )
    .await;
    admin.create("/api/v1/nodes", named("n")).await;
    admin.create("/api/v1/namespaces/default/pods", pod("p", "n")).await;
    let labels = json!({ "projectcalico.org/affinity-type": "host", "projectcalico.org/hostname-hash": "h", "projectcalico.org/ip-version": "4" });
    for plural in ["blockaffinities", "clusterinformations", "ipamblocks", "ippools"] {
        admin
            .create(
                &crd(CALICO, plural).path(),
                crd(CALICO, plural).object("default", labels.clone(), json!({})),
            )
            .await;
    }
}

/// One pod ADD: two processes, each with a new connection. Returns the lists, then the rest.
pub async fn calico_pod_add(client: &Client, selects_affinities: bool) -> (Vec<Reply>, Vec<Reply>) {
    let (calico, ipam) = (client.fresh().protobuf().gzip(), client.fresh().protobuf().gzip());
    let (path, handle) = (|plural| crd(CALICO, plural).path(), unique("handle"));
    let own = "&labelSelector=projectcalico.org/affinity-type=host,projectcalico.org/hostname-hash=h,projectcalico.org/ip-version=4";
    let (pod, block) =
        ("/api/v1/namespaces/default/pods/p", format!("{}/default", path("ipamblocks")));
    let (mut lists, mut others) = (Vec::new(), Vec::new());
    for (client, path) in [
        (&calico, format!("{}/default", path("clusterinformations"))),
        (&calico, pod.into()),
        (&calico, "/api/v1/namespaces/default".into()),
        (&calico, pod.into()),
        (&calico, format!("{}?limit=500", path("ippools"))),
        (&calico, format!("{}?limit=500", path("ippools"))),
        (&ipam, format!("{}?limit=500", path("ipreservations"))),
        (&ipam, "/api/v1/nodes/n".into()),
        (&ipam, format!("{}?limit=500", path("ippools"))),
        (
            &ipam,
            format!(
                "{}?limit=500{}",
                path("blockaffinities"),
                if selects_affinities { own } else { "" }
            ),
        ),
        (&ipam, format!("{}/default", path("ipamconfigs"))),
        (&ipam, format!("{}/default", path("blockaffinities"))),
        (&ipam, format!("{}/{handle}", path("ipamhandles"))),
        (&ipam, block.clone()),
    ] {
        if path.contains('?') { &mut lists } else { &mut others }.push(client.get(&path).await);
    }
    let mut claimed = others.last().unwrap().json();
    claimed["spec"]["color"] = handle.as_str().into();
    others.push(
        ipam.send("POST", &path("ipamhandles"), Some(&crd(CALICO, "ipamhandles").plain(&handle)))
            .await,
    );
    others.push(ipam.send("PUT", &block, Some(&claimed)).await);
    let patcher = calico.header("content-type", "application/strategic-merge-patch+json");
    others.push(
        patcher
            .send(
                "PATCH",
                &format!("{pod}/status"),
                Some(&json!({ "metadata": { "annotations": { "ip": handle } } })),
            )
            .await,
    );
    (lists, others)
}

/// How an agent starts following one collection.
#[derive(Clone, Debug)]
pub struct Subscription {
    pub path: String,
    accept: String,
    /// The query of its list, or `None` for a streaming list.
    list: Option<&'static str>,
    watch: &'static str,
}

impl Subscription {
    /// Everything must come from the cache.
    pub async fn open(&self, client: &Client, streams: bool) -> Watch {
        let (client, path) = (client.gzip(), &self.path);
        let watcher = client.accept(&self.accept.replace("MetadataList", "Metadata"));
        if self.list.is_none() && streams {
            let mut watch = watcher
                .watch(&format!(
                    "{path}&sendInitialEvents=true&resourceVersionMatch=NotOlderThan{}",
                    self.watch
                ))
                .await
                .hit();
            watch.initial_events().await;
            return watch;
        }
        let list = client
            .accept(&self.accept)
            .get(&format!("{path}&{}", self.list.unwrap_or(INFORMER_LIST)))
            .await
            .hit();
        watcher
            .watch(&format!("{path}&resourceVersion={}{}", list.revision, self.watch))
            .await
            .hit()
    }
}

const INFORMER_LIST: &str = "limit=500&resourceVersion=0";
const INFORMER_WATCH: &str = "&allowWatchBookmarks=true&timeout=6m48s&timeoutSeconds=408";

pub fn subscriptions(agent: &str) -> Vec<Subscription> {
    let each = |paths: &[&str], accept: &str, list, watch| {
        let with_query =
            |path: &&str| if path.contains('?') { (*path).into() } else { format!("{path}?") };
        Vec::from_iter(paths.iter().map(|path| Subscription {
            path: with_query(path),
            accept: accept.into(),
            list,
            watch,
        }))
    };
    let (protobuf, json) = (&format!("{PROTOBUF},application/json"), "application/json, */*");
    let (slices, policies) =
        ("/apis/discovery.k8s.io/v1/endpointslices", "/apis/networking.k8s.io/v1/networkpolicies");
    match agent {
        "calico" => {
            let custom = [
                "clusterinformations",
                "felixconfigurations",
                "ippools",
                "ipamblocks",
                "blockaffinities",
            ]
            .map(|plural| crd(CALICO, plural).path());
            let builtin = [
                "/api/v1/pods",
                "/api/v1/nodes",
                "/api/v1/namespaces",
                "/api/v1/serviceaccounts",
                "/api/v1/services",
                slices,
                policies,
            ];
            let paths = [&builtin[..], &custom.each_ref().map(String::as_str)].concat();
            let list = Some("limit=500&resourceVersion=0&resourceVersionMatch=NotOlderThan");
            // Felix as of 3.32, then as of 3.22.
            [
                each(&paths, protobuf, list, "&allowWatchBookmarks=true"),
                each(&paths, json, list, ""),
            ]
            .concat()
        }
        "cilium" => {
            let custom = CILIUM_KINDS.map(|plural| crd(CILIUM, plural).path());
            let (services, slices) = (
                format!("/api/v1/services?{NOT_HEADLESS}"),
                format!(
                    "{slices}?{NOT_HEADLESS}%2Cendpointslice.kubernetes.io%2Fmanaged-by%21%3Dmesh"
                ),
            );
            let builtin = [
                "/api/v1/nodes?fieldSelector=metadata.name%3Dn",
                "/api/v1/pods?fieldSelector=spec.nodeName%3Dn",
                "/api/v1/namespaces",
                &services,
                &slices,
                policies,
            ];
            [
                each(&[CRDS], "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io,application/json", Some(INFORMER_LIST), INFORMER_WATCH),
                each(&builtin, protobuf, None, INFORMER_WATCH),
                each(&custom.each_ref().map(String::as_str), json, None, INFORMER_WATCH),
            ]
            .concat()
        }
        "flannel" => each(&["/api/v1/nodes"], json, Some(INFORMER_LIST), INFORMER_WATCH),
        "kube-proxy" => {
            let (services, slices) = (
                format!("/api/v1/services?fieldSelector=spec.clusterIP%21%3DNone&{NOT_HEADLESS}"),
                format!("{slices}?{NOT_HEADLESS}"),
            );
            let paths = [
                "/api/v1/nodes?fieldSelector=metadata.name%3Dn",
                &services,
                &slices,
                "/apis/networking.k8s.io/v1/servicecidrs",
            ];
            each(&paths, &format!("{PROTOBUF}, */*"), Some(INFORMER_LIST), INFORMER_WATCH)
        }
        other => panic!("no agent {other}"),
    }
}
