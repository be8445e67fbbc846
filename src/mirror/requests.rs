//! The short exchanges with upstream that the machine asks for.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::timeout;

use super::{
    discovery::apiserver_build,
    failure::Failure,
    machine::{ProbeAnswer, ProbeKind, Testimony, WITNESS_LIFETIME, WitnessPlan},
    source::{Source, UpstreamWatch},
};
use crate::{
    api::{Revision, event::Event, schema::Schema},
    retry::Backoff,
    upstream::{ConnectionNumber, Health, Link, OwnClient, Preference},
};

/// The apiserver itself may wait 3 s for its cache before it answers a probe.
const MIN_PROBE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Connected {
    pub link: Link,
    /// Something that differs between builds of the apiserver.
    pub build: Bytes,
}

pub struct OpenedWatch {
    pub watch: UpstreamWatch,
    pub after: Revision,
    /// From just before it was opened.
    pub etcd_revision: Revision,
}

/// It waits for as long as no apiserver can be reached, since that is no fault of this resource.
pub async fn connect(
    upstream: &OwnClient,
    preference: Preference<'_>,
) -> Result<Connected, Failure> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
    let link = loop {
        upstream.endpoints.until(Health::Up).await;
        match upstream.link(preference).await {
            Ok(link) => break link,
            Err(_) => backoff.pause().await,
        }
    };
    if !link.is_http2().await {
        let why = "upstream speaks only HTTP/1.1, over which no probe can vouch for a watch";
        return Err(Failure::Refused(why.into()));
    }
    let build = apiserver_build(&link).await?;
    Ok(Connected { link, build })
}

/// `build` is what the link's first connection found.
pub async fn open_watch(
    link: &Link,
    build: &Bytes,
    schema: &Arc<Schema>,
    after: Revision,
) -> Result<OpenedWatch, Failure> {
    let source = Source::new(link, schema);
    let probed = source.probe().await?;
    // Behind a balancer, the connection after a GOAWAY may lead to an apiserver that has been upgraded.
    if probed.connection != ConnectionNumber::default() && apiserver_build(link).await? != build {
        return Err(Failure::Transient("its apiserver is now of another build".into()));
    }
    // client-go chooses its watches' lifetimes in the same way.
    let lifetime = Duration::from_secs(fastrand::u64(300..600));
    let watch = source.watch(schema, after, lifetime).await?;
    Ok(OpenedWatch { watch, after, etcd_revision: probed.revision })
}

pub async fn probe(
    link: &Link,
    schema: &Arc<Schema>,
    kind: ProbeKind,
    probe_interval: Duration,
) -> Result<ProbeAnswer, Failure> {
    let source = Source::new(link, schema);
    let exchange = async {
        match kind {
            ProbeKind::List => {
                let list = source.probe().await?;
                Ok(ProbeAnswer { revision: list.revision, connection: list.connection })
            }
            ProbeKind::StreamingList => {
                end_of_initial_events(source.streaming_probe(schema).await?).await
            }
        }
    };
    let answer = timeout(probe_interval.max(MIN_PROBE_TIMEOUT), exchange).await;
    answer.unwrap_or_else(|_| Err(Failure::Busy("a probe went unanswered".into())))
}

pub async fn witness(
    link: &Link,
    schema: &Schema,
    plan: WitnessPlan,
) -> Result<Testimony, Failure> {
    let source = Source::new(link, schema);
    let exchange = async {
        if plan.checks_watch_cache && source.watch_cache_revision().await? < plan.target {
            return Ok(Testimony::CacheLags);
        }
        let metadata = Arc::new(schema.of_metadata());
        let mut watch = source.of_metadata().watch(&metadata, plan.after, WITNESS_LIFETIME).await?;
        let mut last_change = plan.after;
        loop {
            match watch.next().await? {
                Some(Event::Change(_, object)) => last_change = object.revision,
                Some(Event::Bookmark(bookmark)) if bookmark.revision >= plan.target => {
                    return Ok(Testimony::Bookmark { revision: bookmark.revision, last_change });
                }
                Some(Event::Bookmark(_)) => {}
                Some(Event::Error { .. }) | None => return Ok(Testimony::Nothing),
            }
        }
    };
    timeout(WITNESS_LIFETIME, exchange).await.unwrap_or(Ok(Testimony::Nothing))
}

async fn end_of_initial_events(mut watch: UpstreamWatch) -> Result<ProbeAnswer, Failure> {
    loop {
        match watch.next().await? {
            Some(Event::Bookmark(bookmark)) if bookmark.ends_initial_events => {
                return Ok(ProbeAnswer {
                    revision: bookmark.revision,
                    connection: watch.connection,
                });
            }
            Some(Event::Change(..) | Event::Bookmark(_)) => {}
            Some(Event::Error { code, message }) => return Err(Failure::from_code(code, &message)),
            None => return Err(Failure::Busy("a probe ended without an answer".into())),
        }
    }
}
