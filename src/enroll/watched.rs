//! Summaries of all the objects that a selector matches, read once or kept current by a watch.

use std::{collections::HashMap, fmt::Debug, pin::pin, sync::Arc};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    api::ListParams,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event, watcher},
    },
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use crate::upstream::client::OrCannot;

/// Only one page of whole objects is in memory at a time.
pub const PAGE_SIZE: u32 = 200;

/// An apiserver that has lost etcd keeps its watches open and silent. Each new watch goes to one that
/// is ready.
const WATCH_SECONDS: u32 = 30;

/// By uid, or the reason why there has been no complete list yet.
type Summaries<T> = Result<HashMap<String, Arc<T>>, String>;

pub struct Watched<T> {
    summaries: Arc<Mutex<Summaries<T>>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + Sync + 'static> Watched<T> {
    pub fn start<K>(api: Api<K>, labels: &str, summarise: fn(&K) -> T) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let not_yet = format!("{} are not listed yet", K::plural(&()));
        let summaries = Arc::new(Mutex::new(Err(not_yet)));
        let config =
            watcher::Config::default().labels(labels).page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
        let task = tokio::spawn(follow(api, config, summarise, summaries.clone()));
        Self { summaries, _task: AbortOnDropHandle::new(task) }
    }

    /// It may be out of date while no apiserver answers.
    pub fn current(&self) -> Result<Vec<Arc<T>>> {
        match &*self.summaries.lock() {
            Ok(summaries) => Ok(summaries.values().cloned().collect()),
            Err(why) => Err(anyhow!(why.clone())),
        }
    }
}

async fn follow<K, T>(
    api: Api<K>,
    config: watcher::Config,
    summarise: fn(&K) -> T,
    shared: Arc<Mutex<Summaries<T>>>,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let uid = |object: &K| object.uid().unwrap_or_default();
    let mut events = pin!(watcher(api, config).default_backoff());
    let mut listed = HashMap::new();
    while let Some(event) = events.next().await {
        let mut summaries = shared.lock();
        match (event, &mut *summaries) {
            (Ok(Event::Init), _) => listed.clear(),
            (Ok(Event::InitApply(object)), _) => {
                listed.insert(uid(&object), Arc::new(summarise(&object)));
            }
            (Ok(Event::InitDone), summaries) => *summaries = Ok(std::mem::take(&mut listed)),
            (Ok(Event::Apply(object)), Ok(current)) => {
                current.insert(uid(&object), Arc::new(summarise(&object)));
            }
            (Ok(Event::Delete(object)), Ok(current)) => {
                current.remove(&uid(&object));
            }
            (Err(watcher::Error::InitialListFailed(error)), Err(why)) => {
                let failed = Err::<(), _>(error).or_cannot(format!("list {}", K::plural(&())));
                *why = failed.err().map(|error| error.to_string()).unwrap_or_default();
            }
            (Err(error), _) => debug!(%error, "a watch has failed"),
            (Ok(_), Err(_)) => {}
        }
    }
}

/// A consistent list, page by page.
pub async fn list<K, T>(
    api: &Api<K>,
    params: ListParams,
    summarise: impl Fn(&K) -> T,
) -> Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let mut params = params.limit(PAGE_SIZE);
    let mut summaries = Vec::new();
    loop {
        let page = api.list(&params).await.or_cannot(format!("list {}", K::plural(&())))?;
        summaries.extend(page.items.iter().map(&summarise));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(summaries);
        }
    }
}
