//! Which pods of one service account exist, and as of when we know that.
//!
//! A watch that is silent may be quiet or dead. So each watch is short, because the apiserver sends a
//! bookmark 2 s before its end, and a probe before that gives the revision which the bookmark must reach.

use std::{collections::HashSet, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::{Response, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::claims::Reference;
use crate::{
    api::{
        Revision,
        accept::{Encoding, Form, Projection},
        event::Framer,
        parse_revision,
    },
    http::Body,
    retry::Backoff,
    upstream::{Answer, Health, Link, OwnClient, Preference},
};

const WATCH_TIME: Duration = Duration::from_secs(7);
const PROBE_AFTER: Duration = Duration::from_millis(2500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// An idle informer comes back within ten minutes.
const STOP_WHEN_UNASKED_FOR: Duration = Duration::from_secs(900);

/// Kubernetes supports 150,000 in a cluster.
const MAX_PODS: usize = 200_000;

const METADATA: Form = Form { encoding: Encoding::Json, projection: Projection::Metadata };

pub struct AccountPods {
    /// The path of a list of them.
    path: String,
    table: Mutex<PodTable>,
    /// False until the first list since somebody asked has ended, well or badly.
    has_tried: watch::Sender<bool>,
    asked: Notify,
}

#[derive(Default)]
struct PodTable {
    /// Those that are not being deleted.
    alive: HashSet<Reference>,
    revision: Revision,
    /// It includes every write from before this.
    current_as_of: Option<Instant>,
    /// The last probe, if the watch has yet to reach its revision.
    awaited: Option<(Instant, Revision)>,
    asked_at: Option<Instant>,
}

#[derive(Deserialize)]
struct PodList {
    metadata: Metadata,
    items: Option<Vec<Pod>>,
}

#[derive(Deserialize)]
struct PodEvent {
    #[serde(rename = "type")]
    event_type: String,
    object: Pod,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
}

/// Of a pod, a list or a bookmark.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<String>,
    #[serde(rename = "continue")]
    continue_token: String,
}

impl AccountPods {
    pub fn new(namespace: &str, account: &str) -> Self {
        Self {
            path: format!(
                "/api/v1/namespaces/{namespace}/pods?fieldSelector=spec.serviceAccountName%3D{account}"
            ),
            table: Mutex::default(),
            has_tried: watch::Sender::new(false),
            asked: Notify::new(),
        }
    }

    /// The last moment at which the pod is known to have existed, unless it is known to be gone or going.
    pub async fn seen_alive_at(&self, pod: &Reference) -> Option<Instant> {
        self.table.lock().asked_at = Some(Instant::now());
        if !*self.has_tried.borrow() {
            self.asked.notify_one();
            let _ = self.has_tried.subscribe().wait_for(|has_tried| *has_tried).await;
        }
        let table = self.table.lock();
        table.current_as_of.filter(|_| table.alive.contains(pod))
    }

    pub fn had(&self, pod: &Reference) -> bool {
        self.table.lock().alive.contains(pod)
    }

    /// Follows the pods while somebody asks about them. It never ends.
    pub async fn follow(&self, own: &OwnClient) {
        loop {
            self.asked.notified().await;
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
            while self.is_wanted() {
                own.endpoints.until(Health::Up).await;
                if let Err(error) = self.list_and_watch(own, &mut backoff).await {
                    warn!(
                        path = self.path,
                        "cannot follow these pods, so their tokens are reviewed: {error:#}"
                    );
                    self.has_tried.send_replace(true);
                    backoff.pause().await;
                }
            }
            self.has_tried.send_replace(false);
            *self.table.lock() = PodTable::default();
        }
    }

    fn is_wanted(&self) -> bool {
        self.table.lock().asked_at.is_some_and(|at| at.elapsed() < STOP_WHEN_UNASKED_FOR)
    }

    async fn list_and_watch(&self, own: &OwnClient, backoff: &mut Backoff) -> Result<()> {
        // A probe moves only its own apiserver's cache, so it must go where the watch went.
        let link = own.link(Preference::Any).await?;
        self.list(&link).await?;
        self.has_tried.send_replace(true);
        while self.is_wanted() {
            let round = async { tokio::try_join!(self.watch(&link), self.probe(&link)) };
            timeout(REQUEST_TIMEOUT, round).await??;
            backoff.reset();
        }
        Ok(())
    }

    async fn list(&self, link: &Link) -> Result<()> {
        let sent = Instant::now();
        let mut listed = PodTable { current_as_of: Some(sent), ..PodTable::default() };
        let mut token = String::new();
        loop {
            let page =
                read_list(link, &format!("{}&limit=500&continue={token}", self.path)).await?;
            for pod in page.items.into_iter().flatten() {
                listed.note(pod.metadata, false)?;
            }
            listed.revision = page.metadata.revision()?;
            token =
                form_urlencoded::byte_serialize(page.metadata.continue_token.as_bytes()).collect();
            if token.is_empty() {
                break;
            }
        }
        let mut table = self.table.lock();
        *table = PodTable { asked_at: table.asked_at, ..listed };
        Ok(())
    }

    async fn watch(&self, link: &Link) -> Result<()> {
        let after = self.table.lock().revision;
        let seconds = WATCH_TIME.as_secs();
        let path = format!(
            "{}&watch=true&allowWatchBookmarks=true&resourceVersion={after}&timeoutSeconds={seconds}",
            self.path
        );
        let mut body = get(link, &path, true).await?.into_body();
        let mut framer = Framer::new(Encoding::Json);
        while let Some(chunk) = body.chunk().await.map_err(anyhow::Error::from_boxed)? {
            framer.push(&chunk);
            while let Some(frame) = framer.next_frame()? {
                let event = serde_json::from_slice(&frame)?;
                self.table.lock().apply(event)?;
            }
        }
        Ok(())
    }

    async fn probe(&self, link: &Link) -> Result<()> {
        sleep(PROBE_AFTER).await;
        let reached = self.table.lock().revision;
        let sent = Instant::now();
        let path = format!("{}%2Cmetadata.name%3Dkube-levee-probe", self.path);
        let revision = read_list(link, &path).await?.metadata.revision()?;
        ensure!(revision >= reached, "etcd has gone back to an earlier revision");
        let mut table = self.table.lock();
        table.awaited = Some((sent, revision));
        table.settle();
        Ok(())
    }
}

impl PodTable {
    fn apply(&mut self, PodEvent { event_type, object }: PodEvent) -> Result<()> {
        ensure!(event_type != "ERROR", "the apiserver ended the watch with an error");
        let revision = object.metadata.revision()?;
        if event_type != "BOOKMARK" {
            self.note(object.metadata, event_type == "DELETED")?;
        }
        self.revision = revision;
        self.settle();
        Ok(())
    }

    fn note(&mut self, pod: Metadata, is_deleted: bool) -> Result<()> {
        let reference = Reference { name: pod.name, uid: pod.uid };
        if is_deleted || pod.deletion_timestamp.is_some() {
            self.alive.remove(&reference);
        } else {
            ensure!(self.alive.len() < MAX_PODS, "there are over {MAX_PODS}");
            self.alive.insert(reference);
        }
        Ok(())
    }

    fn settle(&mut self) {
        if let Some((sent, _)) = self.awaited.take_if(|(_, revision)| *revision <= self.revision) {
            self.current_as_of = Some(sent);
        }
    }
}

impl Metadata {
    fn revision(&self) -> Result<Revision> {
        parse_revision(self.resource_version.as_bytes()).context("an answer has no resourceVersion")
    }
}

async fn get(link: &Link, path: &str, is_watch: bool) -> Result<Response<Body>> {
    let response = link.get(path, &METADATA.accept(is_watch)).await?;
    if response.status() != StatusCode::OK {
        bail!("{}", Answer::read(response).await?.describe());
    }
    Ok(response)
}

async fn read_list(link: &Link, path: &str) -> Result<PodList> {
    let exchange = async { anyhow::Ok(Answer::read(get(link, path, false).await?).await?) };
    let answer = timeout(REQUEST_TIMEOUT, exchange).await??;
    Ok(serde_json::from_slice(&answer.body)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_table_is_current_as_of_a_probe_only_once_the_watch_has_reached_it() {
        let sent = Instant::now();
        let mut table = PodTable { awaited: Some((sent, 9)), ..PodTable::default() };
        for (event_type, revision, is_going, alive, as_of) in [
            ("ADDED", "5", false, 1, None),
            ("BOOKMARK", "8", false, 1, None),
            ("MODIFIED", "9", true, 0, Some(sent)),
            ("ADDED", "10", false, 1, Some(sent)),
            ("DELETED", "11", false, 0, Some(sent)),
        ] {
            let deleted = is_going.then_some("2030-01-01T00:00:00Z");
            let metadata = json!({ "name": "a", "uid": "u", "resourceVersion": revision, "deletionTimestamp": deleted });
            let event = json!({ "type": event_type, "object": { "metadata": metadata } });
            table.apply(serde_json::from_value(event).unwrap()).unwrap();
            assert_eq!((table.alive.len(), table.current_as_of), (alive, as_of), "{revision}");
        }
    }
}
