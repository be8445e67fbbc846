//! Every agent lists the whole collection at the same moment.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use flate2::write::{GzDecoder, MultiGzDecoder};
use memchr::memmem;
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Fixture, Population, Sample, Side, Tally,
    agent::{Agent, Request},
    fan_out::update,
    fixture::{NAME_DIGITS, NAME_PREFIX},
    progress,
};
use crate::api::render::INITIAL_EVENTS_END;

#[derive(Clone, Copy, Debug, Default)]
pub struct ListStorm {
    pub agents: usize,
    pub gzip: bool,
    /// As Calico's IPAM lists: the most recent state, in pages of 500, on a new connection.
    /// Otherwise as informers do: any state, whole, on an open one. Only for custom resources.
    pub consistent: bool,
    /// Updates a second meanwhile.
    pub churn: f64,
}

impl ListStorm {
    pub async fn run(self, fixture: &Fixture, side: &Side, objects: &Population) -> Result<Sample> {
        let tokens = fixture.tokens(self.agents)?;
        let request =
            |path| Request { accept: objects.kind.accept(), gzip: self.gzip, ..Request::get(path) };
        let query = if self.consistent { "limit=500" } else { "resourceVersion=0" };
        // One list beforehand, so that a mirror has been filled and has every object.
        let mut first = side.connect(&tokens[..tokens.len().min(1)], "/version").await?;
        for agent in &mut first {
            let mut attempts = 0..100;
            let whole = request(format!("{}?resourceVersion=0", objects.path));
            while !list(agent, &whole, objects.count, &mut Tally::default()).await?
                && attempts.next().is_some()
            {}
        }
        let mut connected = match self.consistent {
            true => Vec::new(),
            false => side.connect(tokens, "/version").await?,
        };

        let bar = progress(&side.name, "listing", self.agents);
        let done = CancellationToken::new();
        let storm = async {
            let started = Instant::now();
            let mut listers = JoinSet::new();
            for token in tokens {
                let agent = connected.pop();
                let side = side.clone();
                let token = token.clone();
                let bar = bar.clone();
                let count = objects.count;
                let request = request(format!("{}?{query}", objects.path));
                listers.spawn(async move {
                    let mut tally = Tally::default();
                    let mut agent = match agent {
                        Some(agent) => Ok(agent),
                        None => Agent::connect(&side, &token).await,
                    };
                    match &mut agent {
                        Ok(agent) => {
                            match list(agent, &request, count, &mut tally).await {
                                Ok(true) => tally.latencies.push(started.elapsed()),
                                Ok(false) => tally.wrong += 1,
                                Err(_) => tally.failed += 1,
                            }
                            tally.retries = agent.retries;
                        }
                        Err(_) => tally.failed += 1,
                    }
                    bar.inc(1);
                    (tally, agent)
                });
            }
            let finished = listers.join_all().await;
            done.cancel();
            Ok(finished)
        };
        let churn =
            update(fixture, objects, objects.count, self.churn, done.cancelled(), &side.name);
        let ((finished, sample), _) = tokio::try_join!(side.measure(storm), churn)?;

        let mut workload = format!("list {} {}", objects.count, objects.kind.describe());
        workload.extend(
            self.consistent
                .then_some(", consistent")
                .into_iter()
                .chain(self.gzip.then_some(", gzip")),
        );
        workload.extend((self.churn > 0.0).then(|| format!(", {} updates/s", self.churn)));
        Ok(sample.tallied(workload, finished.into_iter().map(|(tally, _)| tally).collect()))
    }
}

/// Lists every page. Returns whether they held all `count` objects once, in order, at one revision.
pub(super) async fn list(
    agent: &mut Agent,
    first: &Request,
    count: usize,
    tally: &mut Tally,
) -> Result<bool> {
    let mut request = first.clone();
    let mut check = Check::default();
    let mut revision = None;
    loop {
        let mut decoder = GzDecoder::new(&mut check);
        let mut intact = true;
        let head = agent.stream(&request, |head, data| {
            tally.bytes += data.len() as u64;
            intact &=
                if head.gzip { decoder.write_all(data) } else { decoder.get_mut().write_all(data) }
                    .is_ok();
        });
        let head = head.await?;
        ensure!(head.status == 200, "a list got {}", head.status);
        intact &= !head.gzip || decoder.try_finish().is_ok();
        drop(decoder);
        tally.hits += u64::from(head.hit);

        let token = check.last_member("continue");
        let at = check.last_member("resourceVersion");
        if !intact || *revision.get_or_insert_with(|| at.clone()) != at {
            return Ok(false);
        }
        if token.is_empty() {
            return Ok(!check.disordered && check.next == count);
        }
        request.path = format!("{}&continue={token}", first.path);
    }
}

/// The same for a streaming list, up to the bookmark that ends its start.
pub(super) async fn streaming_list(
    agent: &mut Agent,
    request: &Request,
    count: usize,
    tally: &mut Tally,
) -> Result<bool> {
    let mut decoder = MultiGzDecoder::new(Check::default());
    let head = agent.watch_until(request, |head, data| {
        tally.bytes += data.len() as u64;
        if head.gzip {
            decoder.write_all(data).and_then(|()| decoder.flush())
        } else {
            decoder.get_mut().write_all(data)
        }?;
        Ok(memmem::find(&decoder.get_ref().tail, INITIAL_EVENTS_END.as_bytes()).is_some())
    });
    let hit = head.await?.hit;
    tally.hits += u64::from(hit);
    Ok(!decoder.get_ref().disordered && decoder.get_ref().next == count)
}

/// Follows the objects' numbers through a body, and keeps only its end.
#[derive(Default)]
struct Check {
    next: usize,
    disordered: bool,
    tail: Vec<u8>,
}

impl Check {
    const TAIL_BYTES: usize = 512;

    /// A member of the list's metadata, which a custom resource's list has last.
    fn last_member(&self, name: &str) -> String {
        let key = format!(r#""{name}":""#);
        let value = memmem::rfind(&self.tail, key.as_bytes())
            .map(|at| &self.tail[at + key.len()..])
            .unwrap_or_default();
        String::from_utf8_lossy(value.split(|b| *b == b'"').next().unwrap_or_default()).into()
    }
}

impl Write for Check {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        const NAME_BYTES: usize = NAME_PREFIX.len() + NAME_DIGITS;
        // A name that ended in the old tail has been counted.
        let from = self.tail.len().saturating_sub(NAME_BYTES - 1);
        self.tail.extend_from_slice(data);
        for at in memmem::find_iter(&self.tail[from..], NAME_PREFIX) {
            if let Some(digits) =
                self.tail.get(from + at + NAME_PREFIX.len()..from + at + NAME_BYTES)
            {
                self.disordered |=
                    str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok())
                        != Some(self.next);
                self.next += 1;
            }
        }
        self.tail.drain(..self.tail.len().saturating_sub(Self::TAIL_BYTES));
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_sees_gaps_and_repeats_however_the_body_is_cut() {
        for (numbers, right) in
            [(&[0, 1, 2][..], true), (&[0, 2], false), (&[0, 1, 1], false), (&[1, 0], false)]
        {
            let body: String =
                numbers.iter().map(|n| format!(r#"{{"name":"{NAME_PREFIX}{n:06}"}},"#)).collect();
            for size in 1..body.len() {
                let mut check = Check::default();
                body.as_bytes().chunks(size).for_each(|chunk| check.write_all(chunk).unwrap());
                assert_eq!((!check.disordered, check.next), (right, numbers.len()));
            }
        }
    }
}
