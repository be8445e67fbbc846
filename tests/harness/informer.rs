//! Clients that list and watch as client-go's reflector does, and keep count of what went wrong.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::{task::JoinSet, time::sleep};

use super::{Client, Crd, Event, Item, Watch, eventually, until};

const SELECTORS: [&str; 4] =
    ["", "labelSelector=tier=x", "labelSelector=tier!=x", "fieldSelector=metadata.name=w1"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub lists: usize,
    pub watches: usize,
    /// Watches that ended by an error, or by the loss of their connection.
    pub breaks: usize,
}

/// The uid and the revision of each object.
pub type Store = BTreeMap<String, (String, u64)>;

pub fn store_of(items: Vec<Item>) -> Store {
    items.into_iter().map(|item| (item.key, (item.uid, item.revision))).collect()
}

/// Why an informer had to list again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relist {
    /// With how the watch was served.
    Error(u64, String),
    Refused(u16, String),
    EndedAtOnce,
    /// Its connection was lost in the watch's first second, before any event or bookmark.
    CutAtOnce,
}

#[derive(Default)]
struct State {
    store: Store,
    counts: Counts,
    relists: Vec<Relist>,
}

#[derive(Default)]
pub struct Informers {
    /// Each with the path and the selector that it lists.
    states: Vec<(String, Arc<Mutex<State>>)>,
    tasks: JoinSet<()>,
}

impl Informers {
    /// Each has its own connection. They are all watching when this returns.
    pub async fn start(client: &Client, path: &str, count: usize) -> Self {
        Self::start_with(client, Self::queries(path, count), |_| true).await
    }

    pub fn queries(path: &str, count: usize) -> Vec<String> {
        SELECTORS.iter().cycle().take(count).map(|selector| format!("{path}?{selector}")).collect()
    }

    /// One for each path with its query. `bookmarks` says which of them ask for those.
    pub async fn start_with(
        client: &Client,
        queries: Vec<String>,
        bookmarks: fn(usize) -> bool,
    ) -> Self {
        let mut informers = Self::default();
        for (number, query) in queries.into_iter().enumerate() {
            informers.add(client.fresh(), query, bookmarks(number));
        }
        until("all are watching", async || informers.are_all_watching()).await;
        informers
    }

    /// One more, on the connection that `client` has.
    pub fn add(&mut self, client: Client, query: String, bookmarks: bool) {
        let state = Arc::<Mutex<State>>::default();
        self.tasks.spawn(reflect(client, query.clone(), bookmarks, state.clone()));
        self.states.push((query, state));
    }

    pub fn are_all_watching(&self) -> bool {
        self.each().iter().all(|one| one.watches > 0)
    }

    pub fn each(&self) -> Vec<Counts> {
        self.states.iter().map(|(_, state)| state.lock().unwrap().counts).collect()
    }

    /// How often each cause has come up.
    pub fn relists(&self) -> BTreeMap<Relist, usize> {
        let mut causes = BTreeMap::new();
        for cause in self.states.iter().flat_map(|(_, state)| state.lock().unwrap().relists.clone())
        {
            *causes.entry(cause).or_default() += 1;
        }
        causes
    }

    pub fn counts(&self) -> Counts {
        self.each().into_iter().fold(Counts::default(), |sum, one| Counts {
            lists: sum.lists + one.lists,
            watches: sum.watches + one.watches,
            breaks: sum.breaks + one.breaks,
        })
    }

    /// Waits until every store equals a list by `direct`. Nothing may be writing.
    pub async fn until_right(&self, direct: &Client) {
        self.until_right_unless(direct, |_, _| false).await;
    }

    /// The same, but for those that `is_excused` accepts by their number and counts. Returns how many
    /// of those are wrong.
    pub async fn until_right_unless(
        &self,
        direct: &Client,
        is_excused: impl Fn(usize, Counts) -> bool,
    ) -> usize {
        let mut expected = BTreeMap::new();
        for (query, _) in &self.states {
            if !expected.contains_key(query) {
                expected
                    .insert(query, store_of(direct.insist("GET", query, None).await.list().items));
            }
        }
        eventually("every store is right", async || {
            let mut excused = 0;
            for (number, (query, state)) in self.states.iter().enumerate() {
                let state = state.lock().unwrap();
                if state.store != expected[query] {
                    excused += is_excused(number, state.counts).then_some(1)?;
                }
            }
            Some(excused)
        })
        .await
    }
}

async fn reflect(client: Client, path: String, bookmarks: bool, state: Arc<Mutex<State>>) {
    let back_off = || sleep(Duration::from_millis(fastrand::u64(200..400)));
    let mut revision = None;
    loop {
        let Some(from) = revision else {
            match client.try_send("GET", &format!("{path}&resourceVersion=0"), None).await {
                Ok(reply) if reply.status == 200 => {
                    let (list, mut state) = (reply.list(), state.lock().unwrap());
                    state.store = store_of(list.items);
                    state.counts.lists += 1;
                    revision = Some(list.revision);
                }
                _ => back_off().await,
            }
            continue;
        };
        let query = format!("{path}&resourceVersion={from}&allowWatchBookmarks={bookmarks}");
        let started = Instant::now();
        let relist = match client.try_watch(&query).await {
            Ok(watch) if watch.head.status == 200 => {
                follow(watch, started, &mut revision, &state).await
            }
            Ok(Watch { head, .. }) if head.status != 429 => {
                Some(Relist::Refused(head.status, head.served().into()))
            }
            _ => {
                back_off().await;
                None
            }
        };
        if let Some(cause) = relist {
            state.lock().unwrap().relists.push(cause);
            revision = None;
            back_off().await;
        }
    }
}

async fn follow(
    mut watch: Watch,
    started: Instant,
    revision: &mut Option<u64>,
    state: &Mutex<State>,
) -> Option<Relist> {
    state.lock().unwrap().counts.watches += 1;
    let mut heard = false;
    loop {
        let next = watch.try_next().await;
        let State { store, counts, .. } = &mut *state.lock().unwrap();
        let Ok(Some(Event { kind, item, code, .. })) = next else {
            counts.breaks += usize::from(next.is_err());
            let cause = if next.is_ok() { Relist::EndedAtOnce } else { Relist::CutAtOnce };
            return (!heard && started.elapsed() < Duration::from_secs(1)).then_some(cause);
        };
        match &*kind {
            "ERROR" => {
                counts.breaks += 1;
                return (code != 429).then(|| Relist::Error(code, watch.head.served().into()));
            }
            "DELETED" => drop(store.remove(&item.key)),
            "BOOKMARK" => {}
            _ => drop(store.insert(item.key, (item.uid, item.revision))),
        }
        (*revision, heard) = (Some(item.revision), true);
    }
}

/// Creates, relabels and deletes a few objects at random. A write that fails is passed over.
pub async fn churn(client: &Client, crd: &Crd, writes: usize) {
    for _ in 0..writes {
        write_at_random(client, &crd.path(), crd.plain("")).await;
        sleep(Duration::from_millis(10)).await;
    }
}

/// One such write. A new object is `template` with other metadata.
pub async fn write_at_random(client: &Client, collection: &str, mut template: Value) {
    let (name, tier) = (format!("w{}", fastrand::u8(..12)), fastrand::choice(["x", "y"]));
    let annotations = json!({ "n": fastrand::u32(..).to_string() });
    let patch = json!({ "metadata": { "name": name, "labels": { "tier": tier }, "annotations": annotations } });
    template["metadata"] = patch["metadata"].clone();
    let path = format!("{collection}/{name}");
    drop(match fastrand::u8(..5) {
        0 => client.try_send("DELETE", &format!("{path}?gracePeriodSeconds=0"), None).await,
        1 | 2 => client.try_send("POST", collection, Some(&template)).await,
        _ => client.try_send("PATCH", &path, Some(&patch)).await,
    });
}

/// Runs `work` while objects change.
pub async fn amid_churn<T>(client: &Client, crd: &Crd, work: impl Future<Output = T>) -> T {
    let done = std::sync::atomic::AtomicBool::new(false);
    let writer = async {
        while !done.load(std::sync::atomic::Ordering::Relaxed) {
            churn(client, crd, 1).await;
            sleep(Duration::from_millis(40)).await;
        }
    };
    let work = async { (work.await, done.store(true, std::sync::atomic::Ordering::Relaxed)).0 };
    tokio::join!(work, writer).0
}
