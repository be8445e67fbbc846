//! A CRD is made, changed, deleted and made again under a running proxy.

use serde_json::json;

use crate::harness::{
    ControlPlane, Crd, Event,
    fixtures::{CRDS, everything},
    unique, until,
};

#[tokio::test]
async fn created_deleted_and_made_again() {
    let plane = ControlPlane::shared().await;
    let (proxy, admin) = (plane.proxy("--lone-list-qps 0").await, plane.admin());
    let client = proxy.client(&plane.account(&[everything()]).await);
    let crd = Crd::new(&format!("{}.levee.test", unique("late")), "widgets", "Widget", false);
    let any = format!("{}?resourceVersion=0", crd.path());
    assert_eq!(client.get(&any).await.status, 404);

    for name in ["first", "second"] {
        crd.install(&admin, crd.definition()).await;
        admin.create(&crd.path(), crd.plain(name)).await;
        until("it is mirrored", async || client.get(&any).await.ok().served() == "hit").await;
        assert_eq!(client.get(&crd.path()).await.hit().names(), [name]);
        let watch = client.watch(&crd.path()).await.hit();

        admin.delete(&format!("{CRDS}/{}", crd.name())).await;
        assert_eq!(
            Vec::from_iter(watch.rest().await.iter().map(Event::summary)),
            [format!("ADDED {name}"), format!("DELETED {name}")]
        );
        for path in [&any, &crd.path(), &format!("{any}&watch=true")] {
            assert_eq!(client.get(path).await.status, 404);
        }
    }
}

#[tokio::test]
async fn edited() {
    let plane = ControlPlane::shared().await;
    let (proxy, admin) = (plane.proxy("").await, plane.admin());
    let crd = Crd::new(&format!("{}.levee.test", unique("edited")), "widgets", "Widget", false);
    let mut definition = crd.definition();
    definition["spec"]["versions"][0]["selectableFields"].take();
    crd.install(&admin, definition.clone()).await;
    let (client, mut versions) = (
        proxy.client(&plane.account(&[everything()]).await),
        definition["spec"]["versions"].take(),
    );
    let edit = async |versions: &_| {
        admin
            .patch(&format!("{CRDS}/{}", crd.name()), json!({ "spec": { "versions": versions } }))
            .await
    };
    admin.create(&crd.path(), crd.plain("a")).await;
    let mut watch = client.watch(&crd.path()).await.hit();
    assert_eq!(watch.change().await.summary(), "ADDED a");

    // An edit that changes no object is bridged, and the watch goes on hearing.
    let mut second = versions[0].clone();
    (second["name"], second["storage"]) = ("v2".into(), false.into());
    versions.as_array_mut().unwrap().push(second);
    edit(&versions).await;
    proxy.until_metric("levee_mirror_fills_total", &["bridged"], 1.0).await;
    admin.create(&crd.path(), crd.plain("b")).await;
    assert_eq!(watch.change().await.summary(), "ADDED b");

    // A new default changes objects and not their revisions. Only a new list can show that.
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["color"]["default"] =
        "blue".into();
    edit(&versions).await;
    assert_eq!(watch.change().await.summary(), "ERROR 410");
    let list = client.get(&format!("{}?resourceVersion=0", crd.path())).await.hit();
    assert_eq!(list.items[0].json()["spec"]["color"], "blue");

    let v2 = format!("{}?resourceVersion=0", crd.path().replace("/v1/", "/v2/"));
    let watch = client.watch(&v2).await.hit();
    versions[1]["served"] = false.into();
    edit(&versions).await;
    assert_eq!(
        Vec::from_iter(watch.rest().await.iter().map(Event::summary)),
        ["ADDED a", "ADDED b"]
    );
    assert_eq!(client.get(&v2).await.status, 404);
}
