//! One side of a comparison: the servers that agents connect to, and what those spend.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Uri;
use tokio::time::{Instant, sleep};

use super::{
    Fixture, Population, Sample, UsageMeter,
    agent::{Agent, AgentRequest},
    progress,
};
use crate::upstream::{Credentials, Target};

/// Where agents connect: the apiserver, or something in front of it.
#[derive(Clone)]
pub struct Side {
    pub name: String,
    /// There is at least one. Each connection goes to one at random, as through a balancer.
    targets: Vec<Target>,
    /// If set, each token keeps to one target instead, as through a relay.
    is_sticky: bool,
    credentials: Arc<Credentials>,
    apiserver: UsageMeter,
    proxy: UsageMeter,
}

impl Side {
    pub fn direct(fixture: &Fixture, apiserver: UsageMeter) -> Self {
        let credentials = fixture.admin.credentials.clone();
        Self {
            name: "direct".into(),
            targets: vec![Target::new(credentials.server.clone())],
            is_sticky: false,
            credentials,
            apiserver,
            proxy: UsageMeter::None,
        }
    }

    /// The same apiserver, behind a proxy whose certificate one of `authorities` signed.
    pub fn through(
        &self,
        name: &str,
        url: Uri,
        authorities: &str,
        proxy: UsageMeter,
    ) -> Result<Self> {
        let credentials = Arc::new(Credentials::trusting(url.clone(), authorities)?);
        Ok(Self {
            name: name.into(),
            targets: vec![Target::new(url)],
            is_sticky: false,
            credentials,
            apiserver: self.apiserver.clone(),
            proxy,
        })
    }

    /// The same side with one more replica, whose certificate has the same authorities.
    pub fn and(mut self, url: Uri, proxy: UsageMeter) -> Self {
        self.targets.push(Target::new(url));
        self.proxy = self.proxy.and(proxy);
        self
    }

    pub fn sticky(self) -> Self {
        Self { is_sticky: true, ..self }
    }

    /// Fails unless every target completes a handshake.
    pub async fn reach(&self) -> Result<()> {
        for target in &self.targets {
            Agent::connect_to(target, &self.credentials, "").await?;
        }
        Ok(())
    }

    /// Whether every replica answers a list of these objects from its cache.
    pub async fn caches(&self, fixture: &Fixture, objects: &Population) -> Result<bool> {
        let path = format!("{}?resourceVersion=0&fieldSelector=metadata.name%3Dnone", objects.path);
        let request = AgentRequest { accept: objects.kind.accept(), ..AgentRequest::get(path) };
        for target in &self.targets {
            let mut agent =
                Agent::connect_to(target, &self.credentials, &fixture.tokens(1)?[0]).await?;
            if !agent.stream(&request, |_, _| ()).await?.hit {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Has every replica review the first `agents` tokens.
    pub async fn present_tokens(&self, fixture: &Fixture, agents: usize) -> Result<()> {
        for target in &self.targets {
            let replica = Self { targets: vec![target.clone()], ..self.clone() };
            replica.connect(fixture.tokens(agents)?).await?;
        }
        Ok(())
    }

    /// Runs `work`, and measures what the servers spend meanwhile.
    pub async fn measure<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, Sample)> {
        let mut apiserver = self.apiserver.start().await;
        let mut proxy = self.proxy.start().await;
        let started = Instant::now();
        let mut work = pin!(work);
        let output = loop {
            tokio::select! {
                output = &mut work => break output?,
                () = sleep(Duration::from_millis(50)) => {
                    apiserver.note_memory();
                    proxy.note_memory();
                }
            }
        };
        let seconds = started.elapsed().as_secs_f64();
        let apiserver = apiserver.finish().await;
        let proxy = proxy.finish().await;
        let side = self.name.clone();
        Ok((output, Sample { side, seconds, apiserver, proxy, ..Sample::default() }))
    }

    /// Connects one agent, to the target that a balancer or a relay would give it.
    pub(super) async fn connect_one(&self, token: &str) -> Result<Agent> {
        let choice =
            if self.is_sticky { crc32fast::hash(token.as_bytes()) } else { fastrand::u32(..) };
        let target = &self.targets[choice as usize % self.targets.len()];
        Agent::connect_to(target, &self.credentials, token).await
    }

    /// Agents that have each made one request, so that no handshake or review is left to measure.
    pub(super) async fn connect(&self, tokens: &[Arc<str>]) -> Result<Vec<Agent>> {
        let bar = progress(&self.name, "connecting", tokens.len());
        let connect = async |token: &Arc<str>| {
            let mut agent = self.connect_one(token).await?;
            agent.fetch(&AgentRequest::get("/version")).await?;
            bar.inc(1);
            Ok(agent)
        };
        stream::iter(tokens).map(connect).buffered(32).try_collect().await
    }
}
