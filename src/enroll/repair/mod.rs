//! Undoing an enrolment that has cut a pod off: we delete the pod, and the webhook leaves its
//! successor alone for as long as the relay fails.

pub mod plan;

use std::sync::Arc;

use anyhow::Result;
use futures_util::{StreamExt, stream::unfold};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ListParams, ObjectMeta, PostParams},
};
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval},
};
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

/// Enough to keep the pace while each takes half a minute, as behind a webhook that times out.
const MAX_REPAIRS_AT_ONCE: usize = 60;

pub struct Repairer<'a> {
    pub installation: &'a Installation,
    pub fleet: &'a WatchedFleet,
    pub health: &'a EnrollHealth,
}

impl Repairer<'_> {
    /// It never ends. Repairs run beside the looks, so that a slow one delays no other.
    pub async fn run(&self) {
        let mut queue = RepairQueue::default();
        let mut looks = interval(LOOK_INTERVAL);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (due, repairs) = mpsc::channel(MAX_REPAIRS_AT_ONCE);
        let look = async {
            loop {
                looks.tick().await;
                let looked = self.look(&mut queue, &due).await;
                self.health.note("look for nodes to repair", looked.err());
            }
        };
        let repairs = unfold(repairs, async |mut repairs| Some((repairs.recv().await?, repairs)));
        let repair = repairs.for_each_concurrent(MAX_REPAIRS_AT_ONCE, async |node| {
            let repaired = self.repair(&node).await;
            self.health.note("repair a node", repaired.err());
        });
        tokio::join!(look, repair);
    }

    async fn look(&self, queue: &mut RepairQueue, due: &mpsc::Sender<String>) -> Result<()> {
        // Only a read from etcd shows that kubelets can report.
        self.installation.relays().await?;
        let fleet = self.fleet.current()?;
        for node in queue.look(&fleet, self.health.relay_ca().as_ref(), Instant::now()) {
            // If there is no room, the node is due again at a later look.
            drop(due.try_send(node));
        }
        self.health.repaired.lock().retain(|node| fleet.host(node).is_some());
        if queue.broken_nodes() == 0 {
            self.health.note("repair a node", None);
        }

        let hosts = fleet.live_hosts().map(|(_, host)| host);
        let unready = hosts.flat_map(|host| &host.relays).filter(|relay| !relay.is_ready());
        self.health.relays_unready.set(unready.count() as i64);
        self.health.nodes_without_relay.set(queue.broken_nodes() as i64);
        Ok(())
    }

    /// It reads the node and its relays once more, consistently, in case a watch is behind.
    async fn repair(&self, name: &str) -> Result<()> {
        let installation = self.installation;
        let node = Api::<Node>::all(installation.client.clone()).get_opt(name).await;
        let nodes = Vec::from_iter(node.or_cannot("read a node")?.as_ref().map(NodeState::of));
        let on_node = ListParams::default()
            .labels(&installation.relay_selector())
            .fields(&format!("spec.nodeName={name}"));
        let relays = installation.own::<Pod>().list(&on_node).await.or_cannot("list relays")?;
        let enrolled = self.fleet.current()?.host(name).map(|host| host.enrolled.clone());
        let fresh = Fleet::new(
            nodes.into_iter().map(Arc::new).collect(),
            relays.iter().map(PodState::of).map(Arc::new).collect(),
            enrolled.unwrap_or_default(),
        );
        for (node, host) in fresh.live_hosts() {
            for (pod, cause) in cut_off(node, host, self.health.relay_ca().as_ref()) {
                self.health.repaired.lock().insert(name.into());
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
