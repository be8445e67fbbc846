//! Clients that list and watch as client-go's reflector does, and keep count of what went wrong.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::json;
use tokio::{task::JoinSet, time::sleep};

use super::{Client, Crd, until};

const SELECTORS: [&str; 4] =
    ["", "labelSelector=tier=x", "labelSelector=tier!=x", "fieldSelector=metadata.name=w1"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub lists: usize,
    pub watches: usize,
    /// Watches that ended by an error, or by the loss of their connection.
    pub breaks: usize,
}

#[derive(Default)]
struct State {
    store: BTreeMap<String, u64>,
    counts: Counts,
}

pub struct Informers {
    path: String,
    states: Vec<Arc<Mutex<State>>>,
    _tasks: JoinSet<()>,
}

impl Informers {
    /// Each has its own connection. They are all watching when this returns.
    pub async fn start(client: &Client, path: &str, count: usize) -> Self {
        let (states, mut tasks) =
            (Vec::from_iter((0..count).map(|_| Arc::<Mutex<State>>::default())), JoinSet::new());
        for (state, selector) in states.iter().zip(SELECTORS.iter().cycle()) {
            tasks.spawn(reflect(client.fresh(), format!("{path}?{selector}"), state.clone()));
        }
        until("all are watching", async || {
            states.iter().all(|state| state.lock().unwrap().counts.watches > 0)
        })
        .await;
        Self { path: path.into(), states, _tasks: tasks }
    }

    pub fn counts(&self) -> Counts {
        self.states.iter().map(|state| state.lock().unwrap().counts).fold(
            Counts::default(),
            |sum, one| Counts {
                lists: sum.lists + one.lists,
                watches: sum.watches + one.watches,
                breaks: sum.breaks + one.breaks,
            },
        )
    }

    /// Waits until every store equals a list by `direct`. Nothing may be writing.
    pub async fn until_right(&self, direct: &Client) {
        for (at, selector) in SELECTORS.iter().enumerate() {
            let items =
                direct.insist("GET", &format!("{}?{selector}", self.path), None).await.list().items;
            let expected: BTreeMap<_, _> =
                items.into_iter().map(|item| (item.key, item.revision)).collect();
            let states = || self.states.iter().skip(at).step_by(SELECTORS.len());
            until("every store is right", async || {
                states().all(|state| state.lock().unwrap().store == expected)
            })
            .await;
        }
    }
}

async fn reflect(client: Client, path: String, state: Arc<Mutex<State>>) {
    let back_off = || sleep(Duration::from_millis(fastrand::u64(200..400)));
    let mut revision = None;
    loop {
        let Some(from) = revision else {
            match client.try_send("GET", &format!("{path}&resourceVersion=0"), None).await {
                Ok(reply) if reply.status == 200 => {
                    let (list, mut state) = (reply.list(), state.lock().unwrap());
                    state.store =
                        list.items.into_iter().map(|item| (item.key, item.revision)).collect();
                    state.counts.lists += 1;
                    revision = Some(list.revision);
                }
                _ => back_off().await,
            }
            continue;
        };
        let started = Instant::now();
        let mut watch = match client
            .try_watch(&format!("{path}&resourceVersion={from}&allowWatchBookmarks=true"))
            .await
        {
            Ok(watch) if watch.head.status == 200 => watch,
            refused => {
                revision.take_if(|_| refused.is_ok_and(|watch| watch.head.status != 429));
                back_off().await;
                continue;
            }
        };
        state.lock().unwrap().counts.watches += 1;
        let mut heard = false;
        let clean = loop {
            let event = match watch.try_next().await {
                Ok(Some(event)) => event,
                ended => break ended.is_ok(),
            };
            let store = &mut state.lock().unwrap().store;
            match &*event.kind {
                "ERROR" => {
                    revision.take_if(|_| event.code != 429);
                    break false;
                }
                "DELETED" => drop(store.remove(&event.item.key)),
                "BOOKMARK" => {}
                _ => drop(store.insert(event.item.key, event.item.revision)),
            }
            (revision, heard) = (Some(event.item.revision), true);
        };
        state.lock().unwrap().counts.breaks += usize::from(!clean);
        revision.take_if(|_| !heard && started.elapsed() < Duration::from_secs(1));
        if revision.is_none() {
            back_off().await;
        }
    }
}

/// Creates, relabels and deletes a few objects at random. A write that fails is passed over.
pub async fn churn(client: &Client, crd: &Crd, writes: usize) {
    for _ in 0..writes {
        let (name, tier) = (format!("w{}", fastrand::u8(..12)), fastrand::choice(["x", "y"]));
        let object =
            crd.object(&name, json!({ "tier": tier }), json!({ "size": fastrand::u32(..) }));
        let path = format!("{}/{name}", crd.path());
        drop(match fastrand::u8(..5) {
            0 => client.try_send("DELETE", &path, None).await,
            1 | 2 => client.try_send("POST", &crd.path(), Some(&object)).await,
            _ => client.try_send("PATCH", &path, Some(&object)).await,
        });
        sleep(Duration::from_millis(10)).await;
    }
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
