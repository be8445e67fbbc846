//! Clients that behave badly, each until it meets the limit that is meant for it. To add one, add a
//! variant and its two arms.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::sleep};

use super::{
    Client, PATIENCE, Proxy, Reply,
    fixtures::{Account, CONFIG_MAPS, named},
    h2_client::H2Client,
    trial::{MAX_UPSTREAM_REQUESTS, Trial},
    unique, until,
};

/// The quota of each neighbour, in plain forwarded requests. The default takes 4,000 writes to spend.
pub const RUDE_QPS: u32 = 2;
pub const RUDE_BURST: u32 = 250;

/// The proxy charges for a scan only if it tests more than 4,096 objects.
pub const SCANNED_OBJECTS: usize = 4200;

/// An unread list of these reserves 2.6 MB, so about 52 lists use up a client's 128 MiB.
pub const LARGE_OBJECTS: usize = 3;
pub const LARGE_OBJECT_BYTES: usize = 1_000_000;

/// How many requests a neighbour leaves unfinished or unread.
const OPEN_REQUESTS: usize = 64;
const _: () = assert!(OPEN_REQUESTS > MAX_UPSTREAM_REQUESTS);

#[derive(Clone, Copy, Debug)]
pub enum Neighbour {
    /// Writes without regard for 429.
    Floods,
    /// Starts more writes than the proxy has places upstream, and never ends them.
    Trickles,
    /// Asks for many large lists, and reads none.
    NeverReads,
    /// Lists a large collection by a selector that no index serves, again and again.
    Scans,
    /// Presents a new, invalid token each time.
    GuessesTokens,
}

impl Neighbour {
    pub const ALL: [Self; 5] =
        [Self::Trickles, Self::Floods, Self::Scans, Self::GuessesTokens, Self::NeverReads];

    pub async fn start(self, trial: &Trial, server: &Client) -> Misbehaviour {
        // A new token makes a new client, whose quota no earlier neighbour has spent.
        let token = trial.plane.token(&trial.rude, serde_json::json!({})).await;
        let account = Account { token, ..trial.rude.clone() };
        let rude = server.token(&account.token);
        let mut misbehaviour =
            Misbehaviour { neighbour: self, tasks: JoinSet::new(), answers: Answers::default() };
        match self {
            Self::Floods => {
                introduce(&rude, &trial.large.path()).await;
                misbehaviour.repeat(&rude, "POST", CONFIG_MAPS, Client::clone);
            }
            Self::Scans => {
                let path = trial.numerous.path();
                introduce(&rude, &path).await;
                let scan = format!("{path}?resourceVersion=0&labelSelector=a+in+(x,y)");
                misbehaviour.repeat(&rude, "GET", &scan, Client::clone);
            }
            Self::GuessesTokens => {
                misbehaviour.repeat(&rude, "GET", "/version", |rude| rude.token(&unique("junk")));
            }
            Self::Trickles => {
                let mut client = H2Client::connect(server, &account, 1).await;
                misbehaviour.leave_open(&mut client, "POST", CONFIG_MAPS);
                // Once a later request on this connection is answered, the server has seen them all.
                client.try_get("/version").await.ok();
            }
            Self::NeverReads => {
                let mut client = H2Client::connect(server, &account, 1).await;
                let path = trial.large.path();
                introduce(&rude, &path).await;
                misbehaviour.leave_open(&mut client, "GET", &format!("{path}?resourceVersion=0"));
            }
        }
        misbehaviour
    }
}

/// Has the proxy review the token and fill the collection's mirror, so that what follows is charged
/// to one client and can come from the cache.
async fn introduce(rude: &Client, collection: &str) {
    let nothing = format!("{collection}?resourceVersion=0&fieldSelector=metadata.name%3Dnone");
    until("the neighbour is known", async || {
        let reply = rude.get(&nothing).await;
        reply.status == 200 && matches!(reply.served(), "hit" | "direct")
    })
    .await;
}

/// A neighbour at work. It goes on until this is dropped.
pub struct Misbehaviour {
    neighbour: Neighbour,
    tasks: JoinSet<()>,
    answers: Answers,
}

impl Misbehaviour {
    /// Waits until the proxy's limit has acted on this neighbour, and fails if it does not.
    pub async fn until_at_its_limit(&self, proxy: &Proxy) {
        match self.neighbour {
            Neighbour::Floods => {
                self.until_refused("client-rate").await;
            }
            Neighbour::GuessesTokens => {
                self.until_refused("reviews").await;
            }
            Neighbour::NeverReads => {
                self.until_refused("client-responses").await;
            }
            Neighbour::Scans => {
                // A cached list costs a fifth of a plain request, and a forwarded one costs five.
                // If that alone is within the quota, the scanning is what spent it.
                let earlier = self.until_refused("client-rate").await;
                let hits = earlier.iter().filter(|served| *served == "hit").count();
                let cost_without_scans = hits / 5 + (earlier.len() - hits) * 5;
                assert!(
                    cost_without_scans < RUDE_BURST as usize * 3 / 4,
                    "scanning is not charged for: {:?}",
                    self.answers.counts()
                );
            }
            Neighbour::Trickles => {
                until("unfinished writes hold no place upstream", async || {
                    proxy.metric("levee_upstream_requests_in_flight", &[]).await == 0.0
                })
                .await;
                assert_eq!(self.answers.counts(), [].into(), "the writes are no longer open");
            }
        }
    }

    /// Returns the answers that came before the first such refusal.
    async fn until_refused(&self, reason: &str) -> Vec<String> {
        let started = Instant::now();
        loop {
            if let Some(earlier) = self.answers.before(reason) {
                return earlier;
            }
            assert!(
                started.elapsed() < PATIENCE,
                "{:?} never met the limit `{reason}`: {:?}",
                self.neighbour,
                self.answers.counts()
            );
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Sends a request up to 80 times a second over two connections, each time as `caller` says.
    fn repeat(
        &mut self,
        rude: &Client,
        method: &'static str,
        path: &str,
        caller: fn(&Client) -> Client,
    ) {
        let connections = [rude.fresh(), rude.fresh()];
        for connection in connections.iter().cycle().take(8) {
            let connection = connection.clone();
            let answers = self.answers.clone();
            let path = path.to_owned();
            let body = (method == "POST").then(|| named("rude"));
            self.tasks.spawn(async move {
                loop {
                    let client = caller(&connection);
                    if let Ok(reply) = client.try_send(method, &path, body.as_ref()).await {
                        answers.note(&reply);
                    }
                    sleep(Duration::from_millis(100)).await;
                }
            });
        }
    }

    /// Starts many requests. It ends the body of no write, and reads the body of no response.
    fn leave_open(&mut self, client: &mut H2Client, method: &str, path: &str) {
        for _ in 0..OPEN_REQUESTS {
            let request = client.request(method, path);
            // An apiserver that has sent GOAWAY takes no more.
            let Ok((response, upload)) = client.sender.send_request(request, method == "GET")
            else {
                break;
            };
            let answers = self.answers.clone();
            self.tasks.spawn(async move {
                let _unfinished = upload;
                let Ok(unread) = response.await else { return };
                let status = unread.status().as_u16();
                answers.note(&Reply { status, headers: unread.headers().clone(), body: "".into() });
                pending::<()>().await;
            });
        }
    }
}

/// How each of a neighbour's requests was served, in order: `hit`, or why it was not one.
#[derive(Clone, Default)]
struct Answers {
    served: Arc<Mutex<Vec<String>>>,
}

impl Answers {
    fn note(&self, reply: &Reply) {
        self.served.lock().unwrap().push(reply.served().into());
    }

    fn before(&self, reason: &str) -> Option<Vec<String>> {
        let served = self.served.lock().unwrap();
        let first = served.iter().position(|one| one == reason)?;
        Some(served[..first].to_vec())
    }

    fn counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for served in self.served.lock().unwrap().iter() {
            *counts.entry(served.clone()).or_default() += 1;
        }
        counts
    }
}
