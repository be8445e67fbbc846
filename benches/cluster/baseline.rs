//! This build against others, which `LEVEE_BENCH_BASELINE` names with commas between them.

use std::time::Duration;

use kube_levee::bench::{
    ObjectKind, Sample, Side, UsageMeter, fan_out::FanOut, list_storm::ListStorm, report,
};

use crate::{
    fewer_bytes::{PODS, RULES},
    harness::{
        Proxy,
        fixtures::PROXIES,
        proxy::{program, rule_for_everybody},
    },
    lab::{Lab, cpu_each, middle, runs},
    real_objects, rollout,
    watches::STEADY,
};

pub async fn run() {
    let mut lab = Lab::start(STEADY.agents).await;
    let custom = lab.fixture.populate(ObjectKind::Custom, 2133).await.unwrap();
    let pods = real_objects::pods(&lab, 500).await;

    for (what, flags, objects) in
        [("No rules", "", custom), ("Fewer bytes", &with_rules(&lab), pods)]
    {
        println!("== {what}");
        let (_proxies, sides) = one_of_each_build(&lab, flags).await;
        let watches = FanOut { duration: Duration::from_secs(2), ..STEADY };
        in_turns(&sides, async |side| watches.run(&lab.fixture, side, &objects).await).await;
        for gzip in [true, false] {
            let lists = ListStorm { agents: 300, gzip, ..ListStorm::default() };
            in_turns(&sides, async |side| lists.run(&lab.fixture, side, &objects).await).await;
        }
    }
}

/// What a compressed delivery costs a replica, at 20 updates a second.
pub async fn deliveries() {
    let lab = Lab::start(STEADY.agents).await;
    let pods = real_objects::pods(&lab, PODS).await;
    let (_proxies, sides) = one_of_each_build(&lab, &with_rules(&lab)).await;
    in_turns(&sides, async |side| STEADY.run(&lab.fixture, side, &pods).await).await;
}

/// What an agent's start costs a replica: its handshake, its token, and three lists and watches.
pub async fn starts() {
    let (lab, pods) = rollout::cluster().await;
    let names =
        Vec::from_iter(programs().iter().map(|program| lab.side(program, lab.plane.address, 0)));
    in_turns(&names, async |Side { name: program, .. }| {
        // A new replica has seen no token. An earlier release ignores the variable.
        let mut setup = lab.plane.setup_of(program, lab.plane.account_in(PROXIES).await);
        setup.command.env("KUBE_LEVEE_LOCAL_TOKEN_CHECKS", "true");
        // Each build serves the certificate that it issues itself.
        setup
            .command
            .env_remove("KUBE_LEVEE_TLS_CERT_FILE")
            .env_remove("KUBE_LEVEE_TLS_PRIVATE_KEY_FILE");
        setup.command.env("KUBE_LEVEE_STATE_DIR", setup.folder.path("state"));
        let flags =
            format!("--warm pods,namespaces,services --shared-identity {}", lab.fixture.user());
        let proxy = setup.start(&flags).await.ready().await;
        let ca = std::fs::read_to_string(proxy.folder.path("state/ca.crt"))?;
        let meter = UsageMeter::Process(proxy.process.id());
        let side = lab.direct.through(program, proxy.anonymous().url().parse()?, &ca, meter)?;
        rollout::ROLLOUT.run(&lab.fixture, &side, &pods).await
    })
    .await;
}

fn programs() -> Vec<String> {
    let others = std::env::var("LEVEE_BENCH_BASELINE").expect("set LEVEE_BENCH_BASELINE");
    std::iter::once(program()).chain(others.split(',').map(String::from)).collect()
}

/// The flag that loads the presets' rules.
fn with_rules(lab: &Lab) -> String {
    format!("--config {}", lab.plane.folder.write("rule.yaml", rule_for_everybody(RULES)))
}

async fn one_of_each_build(lab: &Lab, flags: &str) -> (Vec<Proxy>, Vec<Side>) {
    let mut proxies = Vec::new();
    let mut sides = Vec::new();
    for program in programs() {
        let setup = lab.plane.setup_of(&program, lab.plane.account_in(PROXIES).await);
        let proxy = setup.start(flags).await.ready().await;
        sides.push(lab.side(&program, proxy.address, proxy.process.id()));
        proxies.push(proxy);
    }
    (proxies, sides)
}

/// Prints each side's CPU per operation, and its ratio to the first side's in the same round.
async fn in_turns(sides: &[Side], mut run: impl AsyncFnMut(&Side) -> anyhow::Result<Sample>) {
    let (mut costs, mut workload) = (vec![Vec::new(); sides.len()], String::new());
    // Each round starts with another side. The first round only fills mirrors and segments.
    for round in 0..=3 * runs() {
        for at in (0..sides.len()).map(|turn| (round + turn) % sides.len()) {
            let sample = run(&sides[at]).await.unwrap();
            assert_eq!(sample.wrong + sample.failed, 0, "{sample:?}");
            costs[at].extend((round > 0).then(|| cpu_each(&sample)));
            workload = sample.workload;
        }
    }
    let mut table = format!("{workload}\tCPU EACH\tTO THIS BUILD\tACROSS ROUNDS\n");
    for (side, own) in sides.iter().zip(&costs) {
        let ratios = || own.iter().zip(&costs[0]).map(|(own, first)| own / first);
        table += &format!(
            "{}\t{}\t{:.2}\t{:.2} to {:.2}\n",
            side.name,
            report::time(middle(own.iter().copied())),
            middle(ratios()),
            ratios().fold(f64::MAX, f64::min),
            ratios().fold(0.0, f64::max),
        );
    }
    println!("{}", report::align(&table));
}
