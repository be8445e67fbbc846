//! Every agent lists the whole collection at the same moment.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use flate2::write::{GzDecoder, MultiGzDecoder};
use memchr::memmem;
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    AgentTally, Fixture, Population, Sample, Side,
    agent::{Agent, AgentRequest},
    fan_out::update,
    fixture::{NAME_DIGITS, NAME_PREFIX},
    progress,
};
use crate::api::render::INITIAL_EVENTS_END;

#[derive(Clone, Copy, Debug, Default)]
pub struct ListStorm {
    pub agents: usize,
    pub gzip: bool,
    /// If set, agents list as Calico's IPAM does: the most recent state, in pages of 500, on a new
    /// connection. That works only for custom resources. Otherwise they list as informers do: any
    /// state, whole, on a connection that is open already.
    pub consistent: bool,
    /// How many updates are made each second during the storm.
    pub churn: f64,
}

impl ListStorm {
    pub async fn run(self, fixture: &Fixture, side: &Side, objects: &Population) -> Result<Sample> {
        let tokens = fixture.tokens(self.agents)?;
        let request = |path| AgentRequest {
            accept: objects.kind.accept(),
            gzip: self.gzip,
            ..AgentRequest::get(path)
        };
        let query = if self.consistent { "limit=500" } else { "resourceVersion=0" };
        let whole = request(format!("{}?resourceVersion=0", objects.path));
        for mut agent in side.connect(&tokens[..tokens.len().min(1)]).await? {
            warm_up(&mut agent, &whole, objects.count).await?;
        }
        let mut connected = if self.consistent { Vec::new() } else { side.connect(tokens).await? };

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
                    let mut tally = AgentTally::default();
                    let mut agent = match agent {
                        Some(agent) => Some(agent),
                        None => side.connect_one(&token).await.ok(),
                    };
                    if let Some(agent) = &mut agent {
                        match list(agent, &request, count, &mut tally).await {
                            Ok(true) => tally.latencies.push(started.elapsed()),
                            Ok(false) => tally.wrong += 1,
                            Err(_) => tally.failed += 1,
                        }
                        tally.retries = agent.retries;
                    } else {
                        tally.failed += 1;
                    }
                    bar.inc(1);
                    // The connection stays open, so that closing it is not measured.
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

        let tallies = finished.into_iter().map(|(tally, _)| tally).collect();
        Ok(sample.tallied(self.describe(objects), tallies))
    }

    fn describe(self, objects: &Population) -> String {
        let mut workload = format!("list {} {}", objects.count, objects.kind.describe());
        if self.consistent {
            workload += ", consistent";
        }
        if self.gzip {
            workload += ", gzip";
        }
        if self.churn > 0.0 {
            workload += &format!(", {} updates/s", self.churn);
        }
        workload
    }
}

/// Lists until a mirror has been filled and has every object. If it never has, the storm shows that.
async fn warm_up(agent: &mut Agent, whole: &AgentRequest, count: usize) -> Result<()> {
    for _ in 0..100 {
        if list(agent, whole, count, &mut AgentTally::default()).await? {
            break;
        }
    }
    Ok(())
}

/// Lists every page. Returns whether they held all `count` objects once, in order, at one revision.
pub(super) async fn list(
    agent: &mut Agent,
    first: &AgentRequest,
    count: usize,
    tally: &mut AgentTally,
) -> Result<bool> {
    let mut request = first.clone();
    let mut check = OrderCheck::default();
    let mut revision = None;
    loop {
        let mut decoder = GzDecoder::new(&mut check);
        let mut intact = true;
        let head = agent.stream(&request, |head, data| {
            tally.bytes += data.len() as u64;
            let written =
                if head.gzip { decoder.write_all(data) } else { decoder.get_mut().write_all(data) };
            intact &= written.is_ok();
        });
        let head = head.await?;
        ensure!(head.status == 200, "a list got {}", head.status);
        if head.gzip {
            intact &= decoder.try_finish().is_ok();
        }
        // The decoder has borrowed the check until here.
        drop(decoder);
        tally.hits += u64::from(head.hit);

        let token = check.last_member("continue");
        let at = check.last_member("resourceVersion");
        let first_page_at = revision.get_or_insert_with(|| at.clone());
        if !intact || *first_page_at != at {
            return Ok(false);
        }
        if token.is_empty() {
            return Ok(check.saw_all(count));
        }
        request.path = format!("{}&continue={token}", first.path);
    }
}

/// Reads a streaming list up to its end bookmark. Returns whether it held all `count` objects in order.
pub(super) async fn streaming_list(
    agent: &mut Agent,
    request: &AgentRequest,
    count: usize,
    tally: &mut AgentTally,
) -> Result<bool> {
    let mut decoder = MultiGzDecoder::new(OrderCheck::default());
    let head = agent.watch_until(request, |head, data| {
        tally.bytes += data.len() as u64;
        if head.gzip {
            decoder.write_all(data)?;
            decoder.flush()?;
        } else {
            decoder.get_mut().write_all(data)?;
        }
        Ok(memmem::find(&decoder.get_ref().tail, INITIAL_EVENTS_END.as_bytes()).is_some())
    });
    let hit = head.await?.hit;
    tally.hits += u64::from(hit);
    Ok(decoder.get_ref().saw_all(count))
}

/// Follows the objects' numbers through a body, and keeps only its end.
#[derive(Default)]
struct OrderCheck {
    next: usize,
    disordered: bool,
    tail: Vec<u8>,
}

impl OrderCheck {
    const TAIL_BYTES: usize = 512;

    /// A member of the list's metadata, which a custom resource's list has last.
    fn last_member(&self, name: &str) -> String {
        let key = format!(r#""{name}":""#);
        let Some(at) = memmem::rfind(&self.tail, key.as_bytes()) else { return String::new() };
        let rest = &self.tail[at + key.len()..];
        let value = rest.split(|byte| *byte == b'"').next().unwrap_or_default();
        String::from_utf8_lossy(value).into()
    }

    fn saw_all(&self, count: usize) -> bool {
        !self.disordered && self.next == count
    }
}

impl Write for OrderCheck {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        const NAME_BYTES: usize = NAME_PREFIX.len() + NAME_DIGITS;
        // A name that ended in the old tail has been counted.
        let from = self.tail.len().saturating_sub(NAME_BYTES - 1);
        self.tail.extend_from_slice(data);
        for at in memmem::find_iter(&self.tail[from..], NAME_PREFIX) {
            let name = from + at;
            // A name that is cut off is counted when the next piece completes it.
            let Some(digits) = self.tail.get(name + NAME_PREFIX.len()..name + NAME_BYTES) else {
                continue;
            };
            let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
            self.disordered |= number != Some(self.next);
            self.next += 1;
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
                let mut check = OrderCheck::default();
                body.as_bytes().chunks(size).for_each(|chunk| check.write_all(chunk).unwrap());
                assert_eq!((!check.disordered, check.next), (right, numbers.len()));
            }
        }
    }
}
