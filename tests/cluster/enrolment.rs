//! Enrolment, on real nodes. A cluster takes long to start, so each test has many stages.

mod cluster;
mod life;

use std::time::Instant;

use self::cluster::Cluster;
use crate::harness::skip;

/// Runs the stages in turn. `LEVEE_TEST_STAGES` chooses among those after the first, which installs.
macro_rules! stages {
    ($cluster:ident: $($stage:path,)*) => {
        let mut is_first = true;
        $(
            if std::mem::take(&mut is_first) || is_chosen(stringify!($stage)) {
                let started = Instant::now();
                $stage(&$cluster).await;
                println!("{:.0?}: {}", started.elapsed(), stringify!($stage));
            }
        )*
    };
}

fn is_chosen(stage: &str) -> bool {
    let Ok(chosen) = std::env::var("LEVEE_TEST_STAGES") else { return true };
    let is_chosen = chosen.split(',').any(|part| stage.contains(part));
    if !is_chosen {
        skip(stage, "LEVEE_TEST_STAGES does not name it");
    }
    is_chosen
}

#[tokio::test(flavor = "multi_thread")]
async fn from_install_to_uninstall() {
    let Some(cluster) = Cluster::start().await else { return };
    stages! { cluster:
        life::one_command_moves_kube_proxy,
        life::agents_go_on_while_the_replicas_packets_are_dropped,
        life::rolling_anything_causes_no_list,
        life::other_agents_list_through_the_relay,
        life::other_pods_are_not_touched,
        life::without_replicas_agents_use_the_apiserver,
        life::without_the_webhook_pods_start_unchanged,
        life::a_cold_node_finds_replicas_that_have_moved,
        life::turning_it_off_gives_agents_back_and_a_rollback_leaves_them_working,
        life::uninstalling_removes_everything_or_nothing,
    }
}
