//! What `scripts/demo` shows.

use std::time::Duration;

use kube_levee::bench::{
    ObjectKind,
    fan_out::FanOut,
    list_storm::ListStorm,
    report::{align, time},
};

use crate::lab::{Lab, apiserver_cpu};

const AGENTS: usize = 300;
const OBJECTS: usize = 500;

pub async fn run(keep: bool) {
    eprintln!("3/3 Starting etcd, kube-apiserver and kube-levee on loopback.");
    let mut lab = Lab::start(AGENTS).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, OBJECTS).await.unwrap();
    let (proxy, proxied) = lab.proxy("").await;

    eprintln!(
        "{AGENTS} agents list {OBJECTS} objects and then watch 20 updates a second: first direct, then through kube-levee."
    );
    let lists = ListStorm { agents: AGENTS, gzip: true, ..ListStorm::default() };
    let watches =
        FanOut { agents: AGENTS, rate: 20.0, duration: Duration::from_secs(5), idle_watches: 0 };
    let mut columns = Vec::new();
    for side in [&lab.direct, &proxied] {
        let (listed, watched) = (
            lists.run(&lab.fixture, side, &objects).await.unwrap(),
            watches.run(&lab.fixture, side, &objects).await.unwrap(),
        );
        let proxy_cpu = listed
            .proxy
            .zip(watched.proxy)
            .map_or("-".into(), |(a, b)| time(a.cpu_seconds + b.cpu_seconds));
        columns.push([
            ("", side.name.clone()),
            ("watches on the apiserver", watched.apiserver_watches.unwrap().to_string()),
            ("apiserver CPU for the lists", time(apiserver_cpu(&listed))),
            ("apiserver CPU for the updates", time(apiserver_cpu(&watched))),
            ("kube-levee CPU for both", proxy_cpu),
            ("last list done after", time(listed.seconds)),
            ("events delivered", watched.operations.to_string()),
            (
                "lost, repeated or wrong",
                (listed.failed + listed.wrong + watched.failed + watched.wrong).to_string(),
            ),
        ]);
    }
    let rows: String = columns[0]
        .iter()
        .zip(&columns[1])
        .map(|((what, direct), (_, ours))| format!("{what}\t{direct}\t{ours}\n"))
        .collect();
    println!("\n{}", align(&rows));

    if keep {
        let account = lab.plane.account(&[crate::harness::fixtures::everything()]).await;
        let kubeconfig = proxy.client(&account).kubeconfig(&proxy.folder, "demo");
        let kubectl = lab.plane.programs.command("kubectl");
        println!(
            "Try:\n  {} --kubeconfig {kubeconfig} get affinities -A",
            kubectl.get_program().display()
        );
        println!("The status page is http://{}/. Ctrl-C stops everything.", proxy.admin_address);
        tokio::signal::ctrl_c().await.unwrap();
    }
}
