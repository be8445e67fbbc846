//! Things that go wrong in a cluster which survives them. To add one, add a variant and its arm.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{
    ControlPlane, Crd, Options,
    fixtures::{CONFIG_MAPS, CRDS, named},
    h2_client::H2Client,
    process::free_address,
    trial::Trial,
    unique, until,
};

const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The apiserver closes HTTP/2 connections at random.
    GoAway,
    /// Priority and Fairness has no seats for the rude neighbour.
    ThrottledNeighbour,
    /// Nor for the proxy's TokenReviews and SubjectAccessReviews.
    ThrottledReviews,
    /// Some CRDs have lost their conversion webhook, and are being listed.
    BrokenConversion,
    /// `/readyz` fails, though only events cannot be stored.
    EventsStoreDown,
}

impl Fault {
    pub const ALL: [Self; 5] = [
        Self::GoAway,
        Self::ThrottledNeighbour,
        Self::BrokenConversion,
        Self::ThrottledReviews,
        Self::EventsStoreDown,
    ];

    /// What a control plane needs in order to have these faults.
    pub fn options(faults: &[Self]) -> Options {
        let goaway = faults.contains(&Self::GoAway).then(|| "--goaway-chance=0.02".into());
        Options {
            flags: Vec::from_iter(goaway),
            events_apart: faults.contains(&Self::EventsStoreDown),
            ..Options::default()
        }
    }

    /// Returns once the fault shows. It is never mended.
    pub async fn start(self, trial: &mut Trial) {
        match self {
            Self::GoAway => {
                let server = trial.plane.anonymous();
                let mut client = H2Client::connect(&server, &trial.rude, 1 << 16).await;
                // At a chance of 2%, this many requests all pass once in 500 million runs.
                for _ in 0..1000 {
                    if client.try_get("/version").await.is_err() {
                        return;
                    }
                }
                panic!("the apiserver sends no GOAWAY");
            }
            Self::ThrottledNeighbour => {
                take_seats_from(trial, &trial.rude.user(), json!(["configmaps"])).await;
                let rude = trial.plane.anonymous().token(&trial.rude.token);
                until("the neighbour is throttled", async || {
                    let write =
                        async |_| rude.send("POST", CONFIG_MAPS, Some(&named("rude"))).await.status;
                    join_all((0..8).map(write)).await.contains(&429)
                })
                .await;
            }
            Self::ThrottledReviews => {
                take_seats_from(
                    trial,
                    &trial.proxy.user,
                    json!(["tokenreviews", "subjectaccessreviews"]),
                )
                .await;
                until("reviews fail", async || {
                    let stranger = async |_| {
                        trial.proxy.anonymous().token(&unique("junk")).get("/version").await
                    };
                    join_all((0..8).map(stranger)).await;
                    trial.proxy.metric("levee_reviews_total", &["busy"]).await > 0.0
                })
                .await;
            }
            Self::BrokenConversion => {
                trial.unreadable = join_all((0..6).map(|_| broken_crd(&trial.plane))).await
            }
            Self::EventsStoreDown => {
                trial.plane.cut_off_events();
                trial.proxy.until_metric("levee_upstream_endpoints", &["\"up\""], 0.0).await;
            }
        }
    }
}

async fn take_seats_from(trial: &Trial, user: &str, resources: Value) {
    let (admin, name) = (trial.plane.admin(), unique("no-seats"));
    let limited = json!({ "nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": { "type": "Reject" } });
    let level =
        json!({ "metadata": { "name": name }, "spec": { "type": "Limited", "limited": limited } });
    admin.create(&format!("{FLOW_CONTROL}/prioritylevelconfigurations"), level).await;
    let all = json!(["*"]);
    let rule = json!({
        "subjects": [{ "kind": "User", "user": { "name": user } }],
        "resourceRules": [{ "verbs": all, "apiGroups": all, "resources": resources, "namespaces": all, "clusterScope": true }],
    });
    let spec = json!({ "matchingPrecedence": 2, "priorityLevelConfiguration": { "name": name }, "rules": [rule] });
    admin
        .create(
            &format!("{FLOW_CONTROL}/flowschemas"),
            json!({ "metadata": { "name": name }, "spec": spec }),
        )
        .await;
}

/// The path of a collection whose one object cannot be converted to that path's version.
pub async fn broken_crd(plane: &ControlPlane) -> String {
    let (admin, crd) = (
        plane.admin(),
        Crd::new(&format!("{}.levee.test", unique("g")), "widgets", "Widget", false),
    );
    let mut definition = crd.definition();
    let mut second = definition["spec"]["versions"][0].clone();
    (second["name"], second["storage"]) = ("v2".into(), false.into());
    definition["spec"]["versions"].as_array_mut().unwrap().push(second);
    crd.install(&admin, definition).await;
    admin.create(&crd.path(), crd.plain("w")).await;
    let webhook = json!({ "conversionReviewVersions": ["v1"], "clientConfig": { "url": format!("https://{}", free_address()) } });
    let conversion =
        json!({ "spec": { "conversion": { "strategy": "Webhook", "webhook": webhook } } });
    admin.patch(&format!("{CRDS}/{}", crd.name()), conversion).await;
    let path = format!("/apis/{}/v2/widgets", crd.group);
    until("it cannot be read", async || admin.get(&format!("{path}/w")).await.status == 500).await;
    path
}
