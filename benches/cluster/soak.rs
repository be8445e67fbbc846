//! Ten minutes of mixed faults. It must end with every store right, no relist, no alarm from
//! verification, and level memory.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::{net::TcpStream, time::sleep};

use crate::harness::{
    ControlPlane, Options, Proxy,
    faults::Fault,
    faulty_link::FaultyLink,
    fixtures::{create_all, everything},
    informer::{Informers, amid_churn},
    neighbours::Neighbour,
    trial::Trial,
    until,
};

const LENGTH: Duration = Duration::from_secs(600);

/// Every fault on a cluster of its own, beside every neighbour.
pub async fn faults_and_neighbours() {
    for fault in Fault::ALL {
        let mut trial = Trial::prepare(&[fault]).await;
        fault.start(&mut trial).await;
        for neighbour in Neighbour::ALL {
            let hits = trial.compare(fault, neighbour, fastrand::u64(..1 << 32)).await;
            println!("{fault:?} beside {neighbour:?}: no worse than direct, with {hits} hits");
        }
    }
}

pub async fn run() {
    faults_and_neighbours().await;
    let plane = ControlPlane::start(Options::default()).await;
    let (crd, heavy, servers) = (
        plane.crd(false).await,
        plane.crd(false).await,
        [plane.address, plane.add_apiserver().await],
    );
    let object = |i| {
        heavy.object(
            &format!("w{i}"),
            serde_json::json!({}),
            serde_json::json!({ "color": "x".repeat(100_000) }),
        )
    };
    create_all(&plane.admin(), &heavy.path(), (0..50).map(object)).await;
    let (link, writer) = (
        FaultyLink::start(&servers, Duration::ZERO).await,
        FaultyLink::start(&servers, Duration::ZERO).await,
    );
    let flags = format!(
        "--upstream https://{} --warm {} --probe-interval 2s --max-connection-age 45s --stall-timeout 2s \
         --max-history-bytes 1Mi --max-connections 600 --verify-interval 3s",
        link.address,
        crd.name()
    );
    // One replica lives through it all, and its memory is the one that is watched.
    let (steady, mut other) = (plane.proxy(&flags).await, plane.proxy(&flags).await);
    let balancer = FaultyLink::start(&[steady.address, other.address], Duration::ZERO).await;
    let (agent, abuser) = (
        plane.account(&[everything()]).await,
        steady.client(&plane.account(&[everything()]).await),
    );
    let informers =
        Informers::start(&steady.client(&agent).at(balancer.address), &crd.path(), 200).await;
    let (admin, started, mut resident) =
        (plane.admin().at(writer.address), Instant::now(), Vec::new());

    for round in (0..).take_while(|_| started.elapsed() < LENGTH) {
        let fault = async {
            let name = match round % 6 {
                0 | 1 => {
                    let victims =
                        if round % 6 == 0 { &servers[..] } else { &servers[round / 6 % 2..][..1] };
                    victims.iter().for_each(|victim| plane.kill_apiserver(*victim));
                    join_all(victims.iter().map(|victim| plane.start_apiserver(*victim))).await;
                    "apiservers killed"
                }
                2 => {
                    link.swallow_open_connections();
                    "links silently dead"
                }
                3 => {
                    assert_eq!(alarms(&other).await, 0.0);
                    other.process.signal(Signal::TERM);
                    until("it has drained", async || other.process.exit_status().is_some()).await;
                    other = plane.proxy(&flags).await;
                    balancer.set_backends(&[steady.address, other.address]);
                    "a replica restarted"
                }
                4 => {
                    let stalled = cut(&steady, "stalled").await;
                    let evicted = cut(&steady, "evicted").await;
                    let (path, readers) = (
                        format!("{}?resourceVersion=0", heavy.path()),
                        Vec::from_iter((0..20).map(|_| abuser.fresh())),
                    );
                    let _deaf =
                        join_all(readers.iter().map(|reader| reader.start("GET", &path, None)))
                            .await;
                    let _half_open =
                        join_all((0..800).map(|_| TcpStream::connect(steady.address))).await;
                    until("both limits have cut connections", async || {
                        cut(&steady, "stalled").await > stalled
                            && cut(&steady, "evicted").await > evicted
                    })
                    .await;
                    "deaf readers and half-open handshakes"
                }
                _ => {
                    for batch in 0..10 {
                        let (client, stranger) = (abuser.fresh(), steady.anonymous());
                        let paths = Vec::from_iter((0..100).map(|i| {
                            format!(
                                "{}?resourceVersion=0&labelSelector=k{round}-{batch}-{i}",
                                crd.path()
                            )
                        }));
                        join_all(paths.iter().map(|path| client.try_watch(path))).await;
                        join_all(paths.iter().map(async |junk| {
                            stranger.token(junk).try_send("GET", "/api", None).await
                        }))
                        .await;
                    }
                    "distinct selectors and junk tokens"
                }
            };
            sleep(Duration::from_secs(8)).await;
            name
        };
        let name = amid_churn(&admin, &crd, fault).await;
        informers.until_right(&admin).await;
        resident.push(steady.process.memory("VmRSS") >> 20);
        println!(
            "{:4} s  {name}: every store right, {} MiB, {:?}, relists {:?}",
            started.elapsed().as_secs(),
            resident[round],
            informers.counts(),
            informers.relists(),
        );
    }
    let passed = steady.metric("levee_mirror_verifications_total", &["equal"]).await;
    println!("{passed} verifications passed on the replica that lived through it all");
    assert!(passed > 0.0 && alarms(&steady).await + alarms(&other).await == 0.0);
    assert_eq!(informers.relists(), [].into());
    let peak = |part: &[usize]| *part.iter().max().unwrap();
    let third = resident.len() / 3;
    let (middle, last) = (peak(&resident[third..2 * third]), peak(&resident[2 * third..]));
    println!("peak memory: {middle} MiB in the middle third, {last} MiB in the last");
    assert!(last <= middle + middle / 5, "memory is not level");
}

async fn cut(proxy: &Proxy, reason: &str) -> f64 {
    proxy.metric("levee_connections_cut_total", &[reason]).await
}

async fn alarms(proxy: &Proxy) -> f64 {
    let count = async |result| proxy.metric("levee_mirror_verifications_total", &[result]).await;
    count("wrong").await + count("unsettled").await
}
