//! An aggregated API may answer each caller differently, so it must never be mirrored.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::body::Incoming;
use serde_json::json;

use crate::harness::{
    ControlPlane,
    fixtures::{everything, named, rule},
    https::serve_https,
    until,
};

const GROUP: &str = "metrics.levee.test";

/// It serves all that a mirror needs, and names its one object after the caller. Its `things` look
/// as metrics-server's do, and its `lookalikes` exactly as custom resources do.
fn answer(request: &Request<Incoming>) -> (u16, String, bool) {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    let user = request.headers().get("x-remote-user").map_or("", |user| user.to_str().unwrap());
    let (api_version, name) = (format!("{GROUP}/v1"), user.rsplit(':').next().unwrap());
    let metadata = json!({ "name": name, "uid": "u", "resourceVersion": "1" });
    let item = format!(r#"{{"apiVersion":"{api_version}","kind":"Thing","metadata":{metadata}}}"#);
    match path.rsplit('/').next().unwrap() {
        _ if query.contains("sendInitialEvents") => (422, "{}".into(), false),
        _ if query.contains("watch") => (200, String::new(), true),
        "v1" => {
            let info = |name| json!({ "name": name, "singularName": "", "namespaced": false, "kind": "Thing", "verbs": ["list", "watch"] });
            let mut resources = [info("things"), info("lookalikes")];
            resources[1]["storageVersionHash"] = "h".into();
            let list = json!({ "kind": "APIResourceList", "groupVersion": api_version, "resources": resources });
            (200, list.to_string(), false)
        }
        "things" => {
            let head = format!(r#""kind":"ThingList","apiVersion":"{api_version}""#);
            (
                200,
                format!(r#"{{{head},"metadata":{{"resourceVersion":"1"}},"items":[{item}]}}"#),
                false,
            )
        }
        "lookalikes" => {
            let tail = r#""kind":"ThingList","metadata":{"continue":"","resourceVersion":"1"}"#;
            (200, format!(r#"{{"apiVersion":"{api_version}","items":[{item}],{tail}}}"#), false)
        }
        _ => (404, "{}".into(), false),
    }
}

#[tokio::test]
async fn an_aggregated_api_is_never_mirrored() {
    // Its own cluster: once this API is gone, it would upset other tests' discovery.
    let plane = ControlPlane::start(Default::default()).await;
    let port = serve_https(&plane.ca.server("aggregated"), async |request| {
        let (status, body, stays_open) = answer(&request);
        let body = stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from(body)))]);
        let body = body.chain(stream::pending().take(stays_open.into()));
        let response =
            Response::builder().status(status).header("content-type", "application/json");
        response.body(StreamBody::new(body)).unwrap()
    })
    .await;
    let (admin, mut service, mut api) =
        (plane.admin(), named("api"), named(&format!("v1.{GROUP}")));
    service["spec"] = json!({ "type": "ExternalName", "externalName": "127.0.0.1" });
    api["spec"] = json!({
        "group": GROUP, "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
        "service": { "namespace": "default", "name": "api", "port": port }, "insecureSkipTLSVerify": true,
    });
    admin.create("/api/v1/namespaces/default/services", service).await;
    admin.create("/apis/apiregistration.k8s.io/v1/apiservices", api).await;
    let path = |plural| format!("/apis/{GROUP}/v1/{plural}?resourceVersion=0");
    until("it is served", async || admin.get(&path("things")).await.status == 200).await;

    // Without the right to get CRDs, a proxy can go only by how the API looks.
    let rights = [rule("*", "*", &["create", "list", "watch"])];
    let without_crds = plane.setup(plane.account(&rights).await).start("").await;
    for (proxy, plural) in [(without_crds, "things"), (plane.proxy("").await, "lookalikes")] {
        let caller = plane.account(&[everything()]).await;
        let reply = proxy.client(&caller).get(&path(plural)).await;
        assert_eq!((reply.list().names(), reply.served()), (vec![&*caller.name], "no-mirror"));
        let mirror = proxy.mirror(&format!("{plural}.{GROUP}")).await;
        assert!(mirror["problem"].as_str().unwrap().contains("aggregated"), "{mirror}");
    }
}
