//! Undoing an enrolment that has cut a pod off: we delete the pod, and the webhook leaves its
//! successor alone for as long as the relay fails.

pub mod plan;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ListParams, ObjectMeta, PostParams},
};
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::warn;

use self::plan::{Cause, LOOK_INTERVAL, RepairQueue, cut_off};
use super::{
    Installation,
    fleet::{Fleet, WatchedFleet},
    health::EnrollHealth,
    state::{NodeState, PodState},
};
use crate::upstream::client::OrCannot;

const COMPONENT: &str = "kube-levee-enroll";

pub struct Repairer<'a> {
    pub installation: &'a Installation,
    pub fleet: &'a WatchedFleet,
    pub health: &'a EnrollHealth,
}

impl Repairer<'_> {
    /// It never ends.
    pub async fn run(&self) {
        let mut queue = RepairQueue::default();
        let mut looks = interval(LOOK_INTERVAL);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            looks.tick().await;
            let looked = self.look(&mut queue).await;
            self.health.note("repair nodes", looked.err());
        }
    }

    async fn look(&self, queue: &mut RepairQueue) -> Result<()> {
        // Only a read from etcd shows that kubelets can report.
        self.installation.relays().await?;
        let fleet = self.fleet.current()?;
        let relay_ca = self.health.relay_ca();
        let due = queue.look(&fleet, relay_ca.as_deref(), Instant::now());

        let hosts = fleet.live_hosts().map(|(_, host)| host);
        let unready = hosts.flat_map(|host| &host.relays).filter(|relay| !relay.is_ready());
        self.health.relays_unready.set(unready.count() as i64);
        self.health.nodes_without_relay.set(queue.broken_nodes() as i64);

        let repairs = due.iter().map(|node| self.repair(node, &fleet, relay_ca.as_deref()));
        join_all(repairs).await.into_iter().collect()
    }

    /// It reads the node and its relays once more, in case a watch has fallen silent.
    async fn repair(&self, name: &str, watched: &Fleet, relay_ca: Option<&str>) -> Result<()> {
        let installation = self.installation;
        let node = Api::<Node>::all(installation.client.clone()).get_opt(name).await;
        let nodes = Vec::from_iter(node.or_cannot("read a node")?.as_ref().map(NodeState::of));
        let on_node = ListParams::default()
            .labels(&installation.relay_selector())
            .fields(&format!("spec.nodeName={name}"))
            .match_any();
        let relays = installation.own::<Pod>().list(&on_node).await.or_cannot("list relays")?;
        let fresh = Fleet::new(
            nodes.into_iter().map(Arc::new).collect(),
            relays.iter().map(PodState::of).map(Arc::new).collect(),
            watched.host(name).map(|host| host.enrolled.clone()).unwrap_or_default(),
        );
        for (node, host) in fresh.live_hosts() {
            for (pod, cause) in cut_off(node, host, relay_ca) {
                if installation.delete_pod(&pod).await? {
                    warn!(%pod, why = ?cause.to_string(), "deleted an enrolled pod that was cut off");
                    self.health.repairs.inc();
                    self.record(&pod, &cause).await;
                }
            }
        }
        Ok(())
    }

    async fn record(&self, pod: &PodState, cause: &Cause) {
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", pod.name)),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(pod.namespace.clone()),
                name: Some(pod.name.clone()),
                uid: Some(pod.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some("Warning".into()),
            reason: Some("Repaired".into()),
            message: Some(format!("kube-levee deleted the pod {pod}, because {cause}")),
            source: Some(EventSource { component: Some(COMPONENT.into()), host: None }),
            reporting_component: Some(COMPONENT.into()),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        let events = self.installation.api_in::<Event>(&pod.namespace);
        let created = events.create(&PostParams::default(), &event).await;
        if let Err(error) = created.or_cannot("record an Event") {
            warn!("{error:#}");
        }
    }
}
