//! The main check: a seeded generator sends each request to the proxy and to the apiserver, and
//! the answers must agree. It also knows which must be hits, so forwarding cannot pass it.
//!
//!     LEVEE_DIFFERENTIAL=version=1.32.3,rounds=50,seed=7 cargo test differential::chosen

mod generator;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;

use self::generator::{Case, Generator};
use crate::harness::{
    Client, ControlPlane, Event, Item, Options, PROTOBUF, Reply,
    fixtures::{everything, named, revision},
    skip_even_in_ci, until,
};

fn setting(name: &str) -> Option<&'static str> {
    let all: &'static str = std::env::var("LEVEE_DIFFERENTIAL").ok()?.leak();
    all.split(',').find_map(|setting| setting.strip_prefix(name)?.strip_prefix('='))
}

#[tokio::test(flavor = "multi_thread")]
async fn chosen_version() {
    run(setting("version")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn oldest_version() {
    run(Some("1.30.3")).await;
}

async fn run(version: Option<&'static str>) {
    let plane = ControlPlane::start(Options { version, ..Options::default() }).await;
    let proxy = plane.proxy("--client-qps 0 --lone-list-qps 0 --cache * --cache secrets").await;
    let ours = proxy.client(&plane.account(&[everything()]).await);
    let has_witness = plane.minor_version > 30;
    let mut pair =
        Pair { theirs: ours.at(plane.address), ours, has_witness, counts: BTreeMap::new() };
    let number = |name, default| setting(name).map_or(default, |text: &str| text.parse().unwrap());
    let mut generator = Generator::new(&plane, &pair.ours, number("seed", 1)).await;

    for _ in 0..number("rounds", 3) {
        for _ in 0..12 {
            generator.write(8).await;
            for _ in 0..12 {
                let case = generator.list().await;
                pair.compare_list(&case, &mut generator).await;
            }
        }
        pair.compare_watches(&mut generator).await;
    }
    pair.compare_legacy_watches(&mut generator).await;
    pair.compare_revision_from_the_future(&plane).await;
    pair.compare_one_name_with_a_limit().await;
    pair.compare_field_labels(&plane).await;
    assert_eq!(proxy.metric("levee_auto_shed_cuts_total", &[]).await, 0.0);
    println!("{:?}", pair.counts);
    for (what, least) in [
        ("list hit", 150),
        ("list forwarded", 30),
        ("later page", 20),
        ("gzip", 3),
        ("watch hit", 30),
        ("event", 100),
        ("legacy watch hit", 15),
        ("legacy event", 15),
    ] {
        assert!(pair.counts.get(what) >= Some(&least), "too few of {what}: {:?}", pair.counts);
    }
}

struct Pair {
    ours: Client,
    theirs: Client,
    /// Without one, a consistent list is a hit only if the last write to etcd was to its resource.
    has_witness: bool,
    counts: BTreeMap<&'static str, usize>,
}

impl Pair {
    fn count(&mut self, what: &'static str, more: usize) {
        *self.counts.entry(what).or_default() += more;
    }

    fn clients(&self, case: &Case) -> [Client; 2] {
        [&self.ours, &self.theirs]
            .map(|client| client.accept(&case.accept).header("accept-encoding", case.coding))
    }

    async fn compare_list(&mut self, case: &Case, generator: &mut Generator) {
        let clients = self.clients(case);
        let (ours, theirs) = tokio::join!(clients[0].get(&case.uri), clients[1].get(&case.uri));
        let is_consistent = !case.uri.contains("resourceVersion");
        let is_excused = is_consistent && !self.has_witness && ours.served() == "no-proof";
        let case = &Case { hit: case.hit && !is_excused, ..case.clone() };
        compare_heads(case, &ours, &theirs);
        self.count(if case.hit { "list hit" } else { "list forwarded" }, 1);
        self.count("gzip", usize::from(case.hit && ours.header("content-encoding") == "gzip"));
        if ours.status != 200 || !case.comparable {
            return;
        }
        let (first, expected) = (ours.list(), theirs.list());
        compare_items(case, &first.items, &expected.items);
        assert!(
            first.kind == expected.kind && case.revisions.contains(&first.revision),
            "{case:?}: {first:?}"
        );
        // With selectors, whether an empty last page follows differs even between apiservers.
        assert!(
            case.selects
                || (first.remaining, first.token.is_empty())
                    == (expected.remaining, expected.token.is_empty()),
            "{case:?}"
        );
        if (first.revision, &first.token) == (expected.revision, &expected.token) && !case.reordered
        {
            assert_eq!(ours.text(), theirs.text(), "{case:?}");
        }

        // Later pages show the first one's revision, whoever serves them and whatever is written.
        if !first.token.is_empty() {
            generator.write(2).await;
        }
        let mut all = [Vec::new(), Vec::new()];
        for (side, mut page) in [first, expected].into_iter().enumerate() {
            all[side].append(&mut page.items);
            while !page.token.is_empty() {
                let (revision, server) = (page.revision, generator.rng.usize(..2));
                let reply = clients[server]
                    .get(&format!("{}&continue={}", case.later_pages, page.token))
                    .await;
                // A token of the apiserver's may be ahead of the mirror.
                assert!(
                    (side, server) != (0, 0) || !case.hit || reply.served() == "hit",
                    "{case:?}: {}",
                    reply.served()
                );
                page = reply.list();
                assert_eq!(page.revision, revision, "{case:?}");
                all[side].append(&mut page.items);
                self.count("later page", usize::from(reply.served() == "hit"));
            }
        }
        compare_items(case, &all[0], &all[1]);
    }

    /// Opens many watches on both sides, writes, and reads them all to their timeouts.
    async fn compare_watches(&mut self, generator: &mut Generator) {
        const LIFETIME: Duration = Duration::from_secs(4);
        let mut cases = Vec::new();
        for _ in 0..40 {
            cases.push(generator.watch(LIFETIME).await);
        }
        let started = Instant::now();
        let open = async |case: &Case| {
            let [ours, theirs] = self.clients(case);
            // Read at once: the apiserver drops what a reader has not taken by the timeout.
            [ours.try_watch(&case.uri).await.unwrap(), theirs.try_watch(&case.uri).await.unwrap()]
                .map(|watch| {
                    let readable = watch.head.status == 200 && case.comparable;
                    (
                        watch.head.clone(),
                        tokio::spawn(async move {
                            if readable { watch.rest().await } else { Vec::new() }
                        }),
                    )
                })
        };
        let watches = join_all(cases.iter().map(open)).await;
        let settled = generator.revision;
        generator.write(30).await;
        // On a slow machine a watch may end among the writes, on one side sooner than on the other.
        let mut horizon = u64::MAX;
        if started.elapsed() >= LIFETIME / 2 {
            skip_even_in_ci(
                "the comparison of one round's live events",
                "its writes took too long",
            );
            horizon = settled;
        }

        for (case, [ours, theirs]) in cases.iter().zip(watches) {
            compare_heads(case, &ours.0, &theirs.0);
            let [ours, theirs] =
                [ours.1.await.unwrap(), theirs.1.await.unwrap()].map(|mut events| {
                    events.retain(|event| {
                        if event.kind == "BOOKMARK" {
                            event.ends_initial_events()
                        } else {
                            event.item.revision <= horizon
                        }
                    });
                    events
                });
            compare_events(case, &ours, &theirs);
            self.count("event", ours.len());
            self.count("watch hit", usize::from(case.hit));
        }
    }

    /// Nothing is written meanwhile. The events are the initial ones, or those since an earlier revision.
    async fn compare_legacy_watches(&mut self, generator: &mut Generator) {
        let mut cases = Vec::new();
        for _ in 0..60 {
            cases.push(generator.legacy_watch(Duration::from_secs(4)).await);
        }
        let read = async |case: &Case| {
            let [ours, theirs] = self.clients(case);
            tokio::join!(ours.get(&case.uri), theirs.get(&case.uri))
        };
        let replies = join_all(cases.iter().map(read)).await;
        for (case, (ours, theirs)) in cases.iter().zip(replies) {
            compare_heads(case, &ours, &theirs);
            if case.hit {
                let events = events_of(&ours);
                compare_events(case, &events, &events_of(&theirs));
                self.count("legacy watch hit", 1);
                self.count("legacy event", events.len());
            }
        }
    }

    async fn compare_revision_from_the_future(&self, plane: &ControlPlane) {
        let future = plane.unrelated_write().await + 1_000_000;
        let compare = async |matching| {
            let uri = format!("/api/v1/pods?resourceVersion={future}{matching}");
            let (ours, theirs) = tokio::join!(self.ours.get(&uri), self.theirs.get(&uri));
            let is_excused = !self.has_witness && ours.served() == "no-proof";
            assert!(ours.status >= 500 && (ours.served() == "revision" || is_excused), "{uri}");
            assert_eq!(
                (ours.status, &ours.json()["reason"]),
                (theirs.status, &theirs.json()["reason"]),
                "{uri}"
            );
        };
        join_all(
            ["", "&resourceVersionMatch=NotOlderThan", "&resourceVersionMatch=Exact"].map(compare),
        )
        .await;
    }

    /// Unlike any other list with a limit and a revision, it shows the present.
    async fn compare_one_name_with_a_limit(&self) {
        let path = "/api/v1/namespaces/default/configmaps";
        self.ours.get(&format!("{path}?resourceVersion=0")).await.hit();
        let earlier = revision(&self.theirs.create(path, named("one")).await);
        until_mirrored(&self.ours, path, earlier).await;
        self.theirs.patch(&format!("{path}/one"), json!({ "data": { "a": "b" } })).await;
        let present = self.theirs.get(&format!("{path}?fieldSelector=metadata.name%3Done")).await;
        let uri =
            format!("{path}?fieldSelector=metadata.name%3Done&limit=9&resourceVersion={earlier}");
        for client in [&self.ours, &self.theirs] {
            assert_eq!(client.get(&uri).await.list().items, present.list().items);
        }
    }

    /// The field labels of the kinds that the generator does not write.
    async fn compare_field_labels(&self, plane: &ControlPlane) {
        let template = json!({ "metadata": { "labels": { "a": "b" } }, "spec": { "restartPolicy": "Always", "containers": [{ "name": "c", "image": "i" }] } });
        let mut once = template.clone();
        once["spec"]["restartPolicy"] = "Never".into();
        let request = rcgen::CertificateParams::default()
            .serialize_request(&rcgen::KeyPair::generate().unwrap())
            .unwrap();
        let request =
            base64::Engine::encode(&base64::prelude::BASE64_STANDARD, request.pem().unwrap());
        let slice = json!({ "driver": "d.test", "nodeName": "n", "pool": { "name": "p", "resourceSliceCount": 1 } });
        for (path, object, status, terms) in [
            ("/api/v1/namespaces", json!({}), None, "status.phase=Active"),
            ("/api/v1/namespaces/default/secrets", json!({ "type": "a/b" }), None, "type=a/b"),
            (
                "/api/v1/namespaces/default/replicationcontrollers",
                json!({ "spec": { "template": template } }),
                Some(json!({ "replicas": 200 })),
                "status.replicas=200",
            ),
            (
                "/apis/batch/v1/namespaces/default/jobs",
                json!({ "spec": { "template": once } }),
                Some(json!({ "succeeded": 1 })),
                "status.successful=1",
            ),
            (
                "/apis/certificates.k8s.io/v1/certificatesigningrequests",
                json!({ "spec": { "request": request, "signerName": "a.test/b", "usages": ["client auth"] } }),
                None,
                "spec.signerName=a.test/b",
            ),
            (
                "/apis/resource.k8s.io/v1/resourceslices",
                json!({ "spec": slice }),
                None,
                "spec.nodeName=n,spec.driver=d.test",
            ),
        ] {
            if path.ends_with("resourceslices") && !plane.is_at_least(34, "ResourceSlices' fields")
            {
                continue;
            }
            let mut object = object;
            object["metadata"] = named("labelled")["metadata"].take();
            let mut written = self.theirs.create(path, object).await;
            if let Some(status) = status {
                written = self
                    .theirs
                    .patch(&format!("{path}/labelled/status"), json!({ "status": status }))
                    .await;
            }
            for (selector, client) in [
                (terms.into(), self.ours.clone()),
                (terms.into(), self.ours.protobuf()),
                (terms.replace('=', "!="), self.ours.protobuf()),
            ] {
                let written = revision(&written);
                until_mirrored(&client, path, written).await;
                let uri = format!("{path}?fieldSelector={selector}&resourceVersion={written}");
                let ours = client.get(&uri).await.hit();
                assert_eq!(
                    ours.items,
                    client.at(plane.address).get(&uri).await.list().items,
                    "{uri}"
                );
                assert_eq!(ours.names().contains(&"labelled"), selector == terms, "{uri}");
            }
        }
    }
}

async fn until_mirrored(client: &Client, path: &str, revision: u64) {
    let any = format!("{path}?resourceVersion=0");
    until("the mirror has the write", async || client.get(&any).await.hit().revision >= revision)
        .await;
}

fn compare_heads(case: &Case, ours: &Reply, theirs: &Reply) {
    assert_eq!(
        (ours.status, ours.served() == "hit"),
        (theirs.status, case.hit),
        "{case:?}: {} {}",
        ours.served(),
        theirs.text()
    );
    // Apiservers compress streaming lists only from 1.37.
    let streams = case.hit && case.uri.contains("sendInitialEvents=true");
    let coding: &[_] = if streams { &[] } else { &["content-encoding", "vary"] };
    for &name in ["content-type", "warning", "cache-control"].iter().chain(coding) {
        assert_eq!(ours.header(name), theirs.header(name), "{name} of {case:?}");
    }
}

fn compare_items(case: &Case, ours: &[Item], theirs: &[Item]) {
    match case.reordered {
        true => assert!(ours.iter().map(Item::json).eq(theirs.iter().map(Item::json)), "{case:?}"),
        false => assert_eq!(ours, theirs, "{case:?}"),
    }
}

fn compare_events(case: &Case, ours: &[Event], theirs: &[Event]) {
    let shape = |events: &[Event]| Vec::from_iter(events.iter().map(Event::summary));
    assert_eq!(shape(ours), shape(theirs), "{case:?}");
    for (ours, theirs) in ours.iter().zip(theirs) {
        match &*ours.kind {
            "BOOKMARK" => {
                assert!(ours.item.annotations.keys().eq(theirs.item.annotations.keys()), "{case:?}")
            }
            _ if case.reordered => {
                assert_eq!(ours.item.json(), theirs.item.json(), "{case:?}")
            }
            _ => assert_eq!(ours, theirs, "{case:?}"),
        }
    }
}

/// The events of a watch that has ended, without the bookmarks that only mark time.
fn events_of(reply: &Reply) -> Vec<Event> {
    let is_protobuf = reply.header("content-type").starts_with(PROTOBUF);
    let mut body = bytes::BytesMut::from(&reply.body[..]);
    let events = std::iter::from_fn(|| Event::take(&mut body, is_protobuf));
    events.filter(|event| event.kind != "BOOKMARK" || event.ends_initial_events()).collect()
}
