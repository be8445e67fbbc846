//! What log shippers and metrics agents send: legacy watch paths, workloads, and other libraries' headers.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    ControlPlane, PROTOBUF, Proxy,
    fixtures::{everything, pod, revision, rule},
    process::output_of,
    skip,
};

const METADATA_LIST: &str = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// Lists through two kubeconfigs, writes through the second, and then watches through both.
const KUBECLIENT_SCRIPT: &str = r#"
require 'kubeclient'
namespace, *kubeconfigs = ARGV
clients = kubeconfigs.map do |path|
  context = Kubeclient::Config.read(path).context
  Kubeclient::Client.new(context.api_endpoint, 'v1', as: :parsed,
                         ssl_options: context.ssl_options, auth_options: context.auth_options)
end
scope = { namespace: namespace, field_selector: 'spec.nodeName=n1' }
lists = clients.map { |client| client.get_pods(scope.merge(resource_version: '0')) }

writer = clients.last
%w[n2 n1].each do |node|
  spec = { nodeName: node, containers: [{ name: 'c', image: 'i' }] }
  writer.create_pod({ metadata: { name: "new-#{node}", namespace: namespace }, spec: spec })
end
writer.patch_pod('old-n1', { metadata: { labels: { a: 'b' } } }, namespace)

seen = clients.zip(lists).map do |client, list|
  watch = client.watch_pods(scope.merge(resource_version: list['metadata']['resourceVersion']))
  { items: list['items'], events: watch.to_enum.first(2) }
end
puts JSON.generate(seen)
"#;

async fn hits(proxy: &Proxy, class: &str) -> f64 {
    proxy.metric("levee_requests_total", &[&format!(r#"class="{class}""#), "hit"]).await
}

#[tokio::test]
async fn kubeclient_lists_and_watches_from_the_cache() {
    let check = Command::new("ruby").args(["-e", "require 'kubeclient'"]).output();
    if !check.is_ok_and(|output| output.status.success()) {
        return skip("Ruby's kubeclient", "ruby-kubeclient is not installed");
    }
    let plane = ControlPlane::shared().await;
    let namespace = plane.namespace().await;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    plane.admin().create(&pods, pod("old-n2", "n2")).await;
    let last = revision(&plane.admin().create(&pods, pod("old-n1", "n1")).await);
    // After this, the apiserver's own list at revision 0 has both pods.
    plane.admin().get(&format!("{pods}?resourceVersion={last}")).await.ok();

    let proxy = plane.proxy("").await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let mut ruby = Command::new("ruby");
    ruby.args(["-e", KUBECLIENT_SCRIPT, &namespace]);
    ruby.arg(client.kubeconfig(&proxy.folder, "proxied"));
    ruby.arg(client.at(plane.address).kubeconfig(&proxy.folder, "direct"));
    let [ours, theirs]: [Value; 2] = serde_json::from_str(&output_of(ruby).await).unwrap();

    assert_eq!(ours, theirs);
    assert_eq!(ours["items"].as_array().unwrap().len(), 1);
    for (at, kind, name) in [(0, "ADDED", "new-n1"), (1, "MODIFIED", "old-n1")] {
        let event = &ours["events"][at];
        assert_eq!(event["type"], kind);
        assert_eq!(event["object"]["metadata"]["name"], name);
    }
    assert_eq!((hits(&proxy, "list").await, hits(&proxy, "watch").await), (1.0, 1.0));
}

#[tokio::test]
async fn a_legacy_watch_is_allowed_and_refused_as_the_apiserver_does_it() {
    let plane = ControlPlane::shared().await;
    let namespace = plane.namespace().await;
    let proxy = plane.proxy("").await;
    let mut only_x = rule("", "pods", &["watch"]);
    only_x["resourceNames"] = json!(["x"]);
    let narrow = proxy.client(&plane.account(&[only_x]).await);
    let broad = proxy.client(&plane.account(&[everything()]).await);
    let pods = format!("namespaces/{namespace}/pods");
    for (client, path, status, served) in [
        (&narrow, format!("{pods}/x?"), 200, "hit"),
        (&narrow, format!("{pods}/y?"), 403, "denied"),
        (&narrow, format!("{pods}?fieldSelector=metadata.name%3Dx&"), 403, "denied"),
        (&broad, format!("{pods}/x?fieldSelector=metadata.name%3Dx&"), 200, "hit"),
        (&broad, format!("{pods}/x?fieldSelector=metadata.name%3Dy&"), 400, "selector"),
        (&broad, "pods/x?".into(), 404, "path"),
    ] {
        let uri = format!("/api/v1/watch/{path}timeoutSeconds=1");
        let direct = client.at(plane.address);
        let (ours, theirs) = tokio::join!(client.get(&uri), direct.get(&uri));
        assert_eq!((ours.status, ours.served(), theirs.status), (status, served, status), "{uri}");
    }
}

#[tokio::test]
async fn a_legacy_watch_from_before_the_mirror_is_replayed_and_then_follows_it() {
    let plane = ControlPlane::shared().await;
    let admin = plane.admin();
    let crd = plane.crd(false).await;
    let created = revision(&admin.create(&crd.path(), crd.plain("x")).await);
    let resize = async |size: u32| {
        let patch = json!({ "spec": { "size": size } });
        revision(&admin.patch(&format!("{}/x", crd.path()), patch).await)
    };
    let missed = resize(1).await;
    let proxy = plane.proxy("").await;
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    let uri = format!("/apis/{}/v1/watch/widgets/x?resourceVersion={created}", crd.group);
    let mut watch = client.watch(&uri).await;
    assert_eq!(watch.head.served(), "revision");
    assert_eq!(watch.change().await.item.revision, missed);

    proxy.until_metric("levee_watchers", &[], 1.0).await;
    admin.create(&crd.path(), crd.plain("y")).await;
    let later = resize(2).await;
    assert_eq!(watch.change().await.item.revision, later);
}

#[tokio::test]
async fn workloads_and_ingresses_are_cached_by_default() {
    let plane = ControlPlane::shared().await;
    let namespace = plane.namespace().await;
    let proxy = plane.proxy("--lone-list-qps 0").await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let labels = json!({ "a": "b" });
    let containers = json!([{ "name": "c", "image": "i" }]);
    let workload = json!({
        "selector": { "matchLabels": labels },
        "template": { "metadata": { "labels": labels }, "spec": { "containers": containers } },
    });
    let job =
        json!({ "template": { "spec": { "restartPolicy": "Never", "containers": containers } } });
    let ingress =
        json!({ "defaultBackend": { "service": { "name": "s", "port": { "number": 80 } } } });
    for (group, plural, spec) in [
        ("apps", "replicasets", &workload),
        ("apps", "deployments", &workload),
        ("apps", "statefulsets", &workload),
        ("apps", "daemonsets", &workload),
        ("batch", "jobs", &job),
        ("networking.k8s.io", "ingresses", &ingress),
    ] {
        let path = format!("/apis/{group}/v1/namespaces/{namespace}/{plural}");
        for name in ["x", "y"] {
            plane
                .admin()
                .create(&path, json!({ "metadata": { "name": name }, "spec": spec }))
                .await;
        }
        let uri = format!("{path}?fieldSelector=metadata.name!%3Dy");
        for media in ["application/json", PROTOBUF] {
            for projection in ["", METADATA_LIST] {
                let client = client.accept(&format!("{media}{projection}"));
                let ours = client.get(&uri).await;
                let ours = match (plural, projection) {
                    // A whole one has an annotation that this form lacks.
                    ("daemonsets", METADATA_LIST) => {
                        assert_eq!(ours.served(), "accept");
                        ours.list()
                    }
                    _ => ours.hit(),
                };
                let theirs = client.at(plane.address).get(&uri).await.list();
                assert_eq!(ours.names(), ["x"], "{uri} as {media}{projection}");
                assert_eq!(ours.items, theirs.items, "{uri} as {media}{projection}");
            }
        }
    }
}

#[tokio::test]
async fn only_the_mirror_that_is_read_is_loaded() {
    let plane = ControlPlane::shared().await;
    let account = plane.account(&[everything()]).await;
    let json_metadata = format!("application/json{METADATA_LIST}");
    let go_metadata = format!("{PROTOBUF}{METADATA_LIST},{json_metadata},application/json");
    let go_whole = format!("{PROTOBUF}, */*");
    // The first are those of kube-rs, kubeclient, Python and kube-rs for metadata. The others are client-go's.
    for (encoding, accepts) in [
        ("json", vec![None, Some("*/*"), Some("application/json"), Some(&*json_metadata)]),
        ("protobuf", vec![Some(&*go_metadata), Some(&*go_whole)]),
    ] {
        let proxy = plane.proxy("").await;
        let client = proxy.client(&account);
        let accepting = |accept: Option<String>| match accept {
            Some(accept) => client.accept(&accept),
            None => client.clone(),
        };
        let uri = "/apis/apps/v1/replicasets?resourceVersion=0";
        for accept in accepts {
            accepting(accept.map(String::from)).get(uri).await.hit();
            let of_one_object = accept.map(|accept| accept.replace("MetadataList", "Metadata"));
            accepting(of_one_object).watch(uri).await.hit();

            let status = proxy.status().await;
            let mirrors = status["mirrors"].as_array().unwrap();
            assert_eq!(mirrors.len(), 1, "{accept:?}: {mirrors:?}");
            assert_eq!(mirrors[0]["encoding"], encoding, "{accept:?}");
        }
    }
}
