//! Clients that behave badly. To add one, add a variant and its arm.

use std::{future::pending, time::Duration};

use tokio::{task::JoinSet, time::sleep};

use super::{
    Client,
    fixtures::{CONFIG_MAPS, named},
    h2_client::H2Client,
    trial::Trial,
};

#[derive(Clone, Copy, Debug)]
pub enum Neighbour {
    /// Writes without regard for 429.
    Floods,
    /// Starts many writes, and never ends them.
    Trickles,
    /// Asks for many large lists, and reads none.
    NeverReads,
    /// Lists by a selector that no index serves, again and again.
    Scans,
    /// Presents a new, invalid token each time.
    GuessesTokens,
}

impl Neighbour {
    pub const ALL: [Self; 5] =
        [Self::Trickles, Self::Floods, Self::Scans, Self::GuessesTokens, Self::NeverReads];

    /// It goes on until the set is dropped.
    pub async fn start(self, trial: &Trial, server: &Client) -> JoinSet<()> {
        let (rude, mut tasks) = (server.token(&trial.rude.token), JoinSet::new());
        let mut repeat = |request: fn(&Client) -> (Client, &'static str, String)| {
            for _ in 0..4 {
                let rude = rude.fresh();
                tasks.spawn(async move {
                    loop {
                        let (client, method, path) = request(&rude);
                        drop(
                            client
                                .try_send(
                                    method,
                                    &path,
                                    Some(&named("rude")).filter(|_| method == "POST"),
                                )
                                .await,
                        );
                        sleep(Duration::from_millis(50)).await;
                    }
                });
            }
        };
        match self {
            Self::Floods => repeat(|rude| (rude.clone(), "POST", CONFIG_MAPS.into())),
            Self::Scans => repeat(|rude| {
                (
                    rude.clone(),
                    "GET",
                    "/api/v1/pods?resourceVersion=0&labelSelector=a+in+(x,y)".into(),
                )
            }),
            Self::GuessesTokens => {
                repeat(|rude| (rude.token(&super::unique("junk")), "GET", "/version".into()))
            }
            Self::Trickles | Self::NeverReads => {
                let (method, path) = match self {
                    Self::Trickles => ("POST", CONFIG_MAPS.into()),
                    _ => ("GET", format!("{}?resourceVersion=0", trial.large.path())),
                };
                let (mut client, mut open) =
                    (H2Client::connect(server, &trial.rude, 1).await, Vec::new());
                for _ in 0..60 {
                    let request = client.request(method, &path);
                    open.extend(client.sender.send_request(request, method == "GET"));
                }
                tasks.spawn(async move {
                    let _held = (client, open);
                    pending().await
                });
            }
        }
        tasks
    }
}
