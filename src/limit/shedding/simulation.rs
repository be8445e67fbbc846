//! Replicas that share nothing, before a simulated apiserver, on a paused clock.
//!
//! The apiserver shares its cores equally among all that it is working on.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{ForwardedList, MAX_DELAY, Shedder};
use crate::{
    api::request::Bypass,
    limit::{ClientKey, client::ClientScope},
    testing::{millis, seconds},
};

const TICK: Duration = millis(5);

/// A small request is cheap, but waits for several of the scheduler's time slices.
const SMALL: Duration = millis(10);
const DEAR: Duration = millis(150);

struct Apiserver {
    cores: f64,
    round_trip: Duration,
    /// The work that is left of each request.
    running: Mutex<Vec<(Duration, oneshot::Sender<()>)>>,
}

struct World {
    apiserver: Arc<Apiserver>,
    replicas: Vec<Arc<Shedder>>,
    _tasks: JoinSet<()>,
}

/// Nodes of one account. They stop when this is dropped.
struct Agents {
    /// For each node, its lists that were served and those that were refused.
    counts: Arc<Mutex<Vec<[usize; 2]>>>,
    _tasks: JoinSet<()>,
}

#[derive(Clone, Copy)]
struct Habit {
    work: Duration,
    /// How long each list waits for something else than the apiserver's cores, such as a webhook.
    wait: Duration,
    pause: Duration,
}

const LOOPING: Habit = Habit { work: DEAR, wait: Duration::ZERO, pause: Duration::ZERO };

impl Apiserver {
    async fn run(self: Arc<Self>) {
        loop {
            sleep(TICK).await;
            let mut running = self.running.lock();
            let share = TICK.mul_f64((self.cores / running.len() as f64).min(1.0));
            for (left, _) in running.iter_mut() {
                *left = left.saturating_sub(share);
            }
            running.retain(|(left, _)| !left.is_zero());
        }
    }

    /// Returns how long it took.
    async fn serve(&self, work: Duration) -> Duration {
        let started = Instant::now();
        let (running, done) = oneshot::channel();
        self.running.lock().push((work, running));
        let _ = done.await;
        sleep(self.round_trip).await;
        started.elapsed()
    }
}

impl World {
    fn new(cores: f64, replicas: usize) -> Self {
        Self::with(cores, Duration::ZERO, (0..replicas).map(|_| Shedder::new(false)).collect())
    }

    fn with(cores: f64, round_trip: Duration, replicas: Vec<Arc<Shedder>>) -> Self {
        let apiserver = Arc::new(Apiserver { cores, round_trip, running: Mutex::default() });
        let mut tasks = JoinSet::new();
        tasks.spawn(apiserver.clone().run());
        for replica in replicas.clone() {
            let apiserver = apiserver.clone();
            tasks.spawn(async move {
                loop {
                    let delay = timeout(MAX_DELAY, apiserver.serve(SMALL)).await;
                    replica.handle_probe(Some(delay.unwrap_or(MAX_DELAY)));
                    replica.until_probe_is_due().await;
                }
            });
        }
        Self { apiserver, replicas, _tasks: tasks }
    }

    fn agents(&self, account: &str, nodes: usize, habit: Habit) -> Agents {
        let counts = Arc::new(Mutex::new(vec![[0, 0]; nodes]));
        let mut tasks = JoinSet::new();
        for node in 0..nodes {
            let scope = ClientScope::Node(node.to_string());
            let client = Arc::new(ClientKey { user: account.into(), scope });
            let replica = self.replicas[node % self.replicas.len()].clone();
            let apiserver = self.apiserver.clone();
            let counts = counts.clone();
            let mut rng = fastrand::Rng::with_seed(node as u64);
            tasks.spawn(async move {
                sleep(habit.pause.mul_f64(rng.f64())).await;
                loop {
                    let list = ForwardedList { resource: "things".into(), why: Bypass::Resource };
                    let Ok(place) = replica.enter(&client, list).await else {
                        counts.lock()[node][1] += 1;
                        sleep(seconds(rng.u64(1..=3))).await;
                        continue;
                    };
                    sleep(habit.wait).await;
                    apiserver.serve(habit.work.mul_f64(0.5 + rng.f64())).await;
                    drop(place);
                    counts.lock()[node][0] += 1;
                    sleep(habit.pause.mul_f64(2.0 * rng.f64())).await;
                }
            });
        }
        Agents { counts, _tasks: tasks }
    }

    /// Callers that go to the apiserver directly, and list in a loop.
    fn others(&self, count: usize) -> JoinSet<()> {
        JoinSet::from_iter((0..count).map(|_| {
            let apiserver = self.apiserver.clone();
            async move {
                loop {
                    apiserver.serve(DEAR).await;
                }
            }
        }))
    }

    fn cut_accounts(&self) -> Vec<String> {
        let cuts = self.replicas.iter().flat_map(|replica| replica.report().cuts);
        let mut accounts = Vec::from_iter(cuts.map(|cut| cut.account.to_string()));
        accounts.sort();
        accounts.dedup();
        accounts
    }

    fn cuts_begun(&self) -> u64 {
        self.replicas.iter().map(|replica| replica.report().cuts_begun).sum()
    }

    /// The longest that an administrator's request takes in this time.
    async fn worst_delay(&self, time: Duration) -> Duration {
        let end = Instant::now() + time;
        let mut worst = Duration::ZERO;
        while Instant::now() < end {
            worst = worst.max(self.apiserver.serve(SMALL).await);
            sleep(millis(200)).await;
        }
        worst
    }

    /// How long each cut lasts that begins in this time, in seconds.
    async fn lengths_of_cuts(&self, time: Duration) -> Vec<usize> {
        let mut is_cut = Vec::new();
        for _ in 0..time.as_secs() {
            sleep(seconds(1)).await;
            is_cut.push(!self.cut_accounts().is_empty());
        }
        is_cut.split(|is_cut| !is_cut).map(<[bool]>::len).filter(|&length| length > 0).collect()
    }

    /// Returns how long it took.
    async fn until_no_cut_is_left(&self) -> Duration {
        crate::testing::until("no cut is left", || self.cut_accounts().is_empty()).await
    }
}

impl Agents {
    fn served(&self) -> usize {
        self.counts.lock().iter().map(|[served, _]| served).sum()
    }

    fn refused(&self) -> usize {
        self.counts.lock().iter().map(|[_, refused]| refused).sum()
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_rollout_is_cut_once_keeps_the_apiserver_busy_and_starves_no_node() {
    for (cores, replicas) in [(2.0, 1), (2.0, 3), (16.0, 3)] {
        let world = World::new(cores, replicas);
        let neighbour =
            world.agents("neighbour", 3, Habit { work: SMALL, pause: seconds(1), ..LOOPING });
        sleep(seconds(5)).await;
        let rollout = world.agents("rollout", 200, LOOPING);
        sleep(seconds(10)).await;

        let case = format!("{cores} cores, {replicas} replicas");
        let worst = world.worst_delay(seconds(170)).await;
        assert!(worst < millis(200), "{case}: {worst:?}");
        assert_eq!(world.cut_accounts(), ["rollout"], "{case}");
        assert_eq!(world.cuts_begun(), replicas as u64, "{case}");
        let at_most = 180.0 * cores / DEAR.as_secs_f64();
        assert!(rollout.served() as f64 > 0.85 * at_most, "{case}: {}", rollout.served());
        assert!(rollout.counts.lock().iter().all(|[served, _]| *served > 0), "{case}");
        assert_eq!(neighbour.refused(), 0, "{case}");

        drop(rollout);
        assert!(world.until_no_cut_is_left().await < seconds(15), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn two_heavy_accounts_share_the_apiserver() {
    let world = World::new(4.0, 2);
    let first = world.agents("first", 300, LOOPING);
    sleep(seconds(30)).await;
    let before = first.served();
    let second = world.agents("second", 60, LOOPING);
    sleep(seconds(10)).await;
    assert!(world.worst_delay(seconds(110)).await < millis(200));
    assert_eq!(world.cut_accounts(), ["first", "second"]);
    let ratio = (first.served() - before) as f64 / second.served() as f64;
    assert!((0.5..2.0).contains(&ratio), "{ratio}");
}

#[tokio::test(start_paused = true)]
async fn in_an_overload_from_elsewhere_a_small_account_is_never_cut() {
    // A small request then takes from 0.2 s to twice as long as a probe waits.
    for others in [40, 150, 600, 2000] {
        let world = World::new(2.0, 1);
        // Five small lists a second, from enough nodes that they pile up.
        let small =
            world.agents("small", 300, Habit { work: SMALL, pause: seconds(60), ..LOOPING });
        sleep(seconds(60)).await;
        let _others = world.others(others);
        sleep(seconds(120)).await;
        assert_eq!((world.cuts_begun(), small.refused()), (0, 0), "{others}");
    }
}

/// Priority and fairness lets some probes pass, while the lists of another account wait in its queues.
#[tokio::test(start_paused = true)]
async fn lucky_probes_do_not_make_a_small_account_look_large() {
    let five_a_second = (300, Habit { work: SMALL, pause: seconds(60), ..LOOPING }, seconds(30));
    let eight_just_now = (8, Habit { work: SMALL, ..LOOPING }, TICK);
    for (nodes, habit, for_how_long) in [five_a_second, eight_just_now] {
        let world = World::new(2.0, 1);
        sleep(seconds(1)).await;
        let _others = world.others(800);
        sleep(seconds(30)).await;
        let _small = world.agents("small", nodes, habit);
        sleep(for_how_long).await;
        for delay in [5, 200, 200] {
            world.replicas[0].handle_probe(Some(millis(delay)));
        }
        assert_eq!(world.cuts_begun(), 0, "{nodes}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_overload_from_elsewhere_any_other_cut_is_soon_lifted() {
    for (others, nodes) in [(40, 100), (600, 100), (2000, 300)] {
        let world = World::new(2.0, 2);
        let pause = millis(30) * nodes as u32;
        let _busy = world.agents("busy", nodes, Habit { work: 2 * SMALL, pause, ..LOOPING });
        sleep(seconds(30)).await;
        let _others = world.others(others);

        // The cut is tried three times in these five minutes.
        let cuts = world.lengths_of_cuts(seconds(300)).await;
        assert!((1..=3).contains(&cuts.len()), "{others}: {cuts:?}");
        assert!(cuts.iter().all(|&length| length <= 30), "{others}: {cuts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn lulls_in_an_overload_from_elsewhere_do_not_keep_a_cut() {
    for lull in [millis(1500), seconds(3)] {
        let world = World::new(2.0, 1);
        let habit = Habit { work: 2 * SMALL, pause: seconds(3), ..LOOPING };
        let _busy = world.agents("busy", 100, habit);
        sleep(seconds(30)).await;
        let overloads = async {
            for _ in 0..8 {
                let mut others = world.others(40);
                sleep(seconds(15)).await;
                others.shutdown().await;
                world.apiserver.running.lock().retain(|(_, caller)| !caller.is_closed());
                sleep(lull).await;
            }
        };
        let ((), cuts) = tokio::join!(overloads, world.lengths_of_cuts(seconds(120)));
        assert!(!cuts.is_empty(), "{lull:?}");
        assert!(cuts.iter().all(|&length| length <= 30), "{lull:?}: {cuts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn surges_in_an_overload_from_elsewhere_do_not_keep_a_cut() {
    let world = World::new(2.0, 1);
    let habit = Habit { work: 2 * SMALL, pause: seconds(3), ..LOOPING };
    let _busy = world.agents("busy", 100, habit);
    sleep(seconds(30)).await;
    let _others = world.others(40);
    let surges = async {
        for _ in 0..20 {
            sleep(seconds(14)).await;
            let _surge = world.others(40);
            sleep(seconds(1)).await;
        }
    };
    let ((), cuts) = tokio::join!(surges, world.lengths_of_cuts(seconds(300)));
    assert!(cuts.len() > 1, "{cuts:?}");
    assert!(cuts.iter().all(|&length| length <= 30), "{cuts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_bad_rollout_is_held_back_during_an_overload_from_elsewhere() {
    let world = World::new(2.0, 1);
    sleep(seconds(1)).await;
    let _others = world.others(40);
    let alone = world.worst_delay(seconds(5)).await;
    let _rollout = world.agents("rollout", 500, LOOPING);
    let worst = world.worst_delay(seconds(600)).await;
    assert!(worst < 6 * alone, "{worst:?} against {alone:?}");
}

#[tokio::test(start_paused = true)]
async fn a_few_lists_that_the_apiserver_bore_well_are_not_blamed_for_a_later_overload() {
    let world = World::new(2.0, 1);
    let patient = world.agents("patient", 6, Habit { work: SMALL, wait: seconds(6), ..LOOPING });
    sleep(seconds(60)).await;
    let _others = world.others(400);
    sleep(seconds(60)).await;
    assert_eq!((world.cuts_begun(), patient.refused()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_few_nodes_are_cut_though_no_probe_gets_through() {
    for overloaded_for in [0, 120] {
        let world = World::new(2.0, 1);
        let _others = world.others(2000);
        sleep(seconds(overloaded_for)).await;
        let _rollout = world.agents("rollout", 80, LOOPING);
        sleep(seconds(20)).await;
        assert_eq!(world.cut_accounts(), ["rollout"], "{overloaded_for}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_rollout_is_cut_again_after_an_overload_from_elsewhere() {
    let world = World::new(2.0, 1);
    let _rollout = world.agents("rollout", 200, LOOPING);
    sleep(seconds(30)).await;
    let others = world.others(100);
    sleep(seconds(60)).await;
    drop(others);
    sleep(seconds(60)).await;
    // Nor does what it allows creep up in time.
    let worst = world.worst_delay(seconds(900)).await;
    assert!(worst < millis(200), "{worst:?}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_cut_for_a_slow_webhook_a_distant_apiserver_or_a_herd_that_fits() {
    let behind_a_webhook = Habit { work: SMALL, wait: seconds(10), ..LOOPING };
    let now_and_then = Habit { work: SMALL, pause: seconds(5), ..LOOPING };
    for (round_trip, habit) in [(0, behind_a_webhook), (300, now_and_then), (0, now_and_then)] {
        let world = World::with(64.0, millis(round_trip), vec![Shedder::new(false)]);
        let agents = world.agents("agent", 300, habit);
        sleep(seconds(60)).await;
        assert_eq!((world.cuts_begun(), agents.refused()), (0, 0), "{round_trip}");
        assert!(agents.served() >= 1500, "{round_trip}: {}", agents.served());
    }
}

#[tokio::test(start_paused = true)]
async fn an_observer_reports_the_cut_for_as_long_as_the_overload_lasts_and_refuses_nothing() {
    let world = World::with(2.0, Duration::ZERO, vec![Shedder::new(true)]);
    sleep(seconds(1)).await;
    let rollout = world.agents("rollout", 200, LOOPING);
    sleep(seconds(30)).await;
    assert!(world.worst_delay(seconds(60)).await > millis(900));
    assert_eq!((world.cut_accounts(), world.cuts_begun()), (vec!["rollout".to_owned()], 1));
    assert_eq!(rollout.refused(), 0);
}
