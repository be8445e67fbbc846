//! Enrolment, on real nodes. A cluster takes long to start, so each test has many stages.

mod bad_upgrades;
mod cluster;
mod doctor;
mod earlier_release;
mod leaving;
mod life;
mod new_nodes;
mod no_repair;
mod off_switch;
mod platforms;
mod status;
mod witness;
mod workloads;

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
        off_switch::it_needs_no_enroll_and_causes_no_list,
        off_switch::an_upgrade_neither_undoes_it_nor_waits_on_it,
        life::without_the_webhook_pods_start_unchanged,
        life::without_replicas_agents_use_the_apiserver,
        life::a_cold_node_finds_replicas_that_have_moved,
        life::turning_it_off_gives_agents_back_and_a_rollback_leaves_them_working,
        leaving::an_on_delete_daemon_set_is_waited_for,
        leaving::a_successor_that_crash_loops_is_named,
        leaving::the_give_back_goes_on_by_itself,
        leaving::a_second_uninstall_leaves_nothing,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_mistake_costs_a_node_its_network() {
    let Some(cluster) = Cluster::start().await else { return };
    stages! { cluster:
        bad_upgrades::install_with_enroll_pinned,
        bad_upgrades::a_bad_rule_is_refused_in_the_proxys_words,
        bad_upgrades::a_missing_image_is_refused,
        bad_upgrades::a_node_that_loses_its_relay_to_a_forced_upgrade_is_repaired,
        bad_upgrades::a_good_upgrade_replaces_the_pinned_enroll,
        new_nodes::a_node_without_our_image_goes_direct,
        new_nodes::a_node_that_cannot_fall_back_is_not_enrolled,
        new_nodes::its_relay_is_upgraded_all_the_same,
        new_nodes::it_is_enrolled_once_it_can_fall_back,
        new_nodes::losing_the_way_later_is_loud,
        new_nodes::a_node_that_joins_behind_a_firewall_goes_direct,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn alarms_and_repairs_come_only_with_cause() {
    let Some(cluster) = Cluster::start().await else { return };
    stages! { cluster:
        doctor::it_fails_until_a_pod_is_enrolled,
        status::it_shows_the_replicas_and_where_each_agent_is,
        doctor::a_canary_is_no_failure,
        doctor::typha_is_no_failure,
        doctor::being_off_is_no_failure,
        doctor::it_names_each_broken_replica,
        no_repair::when_a_node_reboots,
        no_repair::when_the_relays_roll,
        no_repair::when_the_apiserver_is_away_for_three_minutes,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn any_workload_on_any_platform() {
    let Some(cluster) = Cluster::start().await else { return };
    stages! { cluster:
        platforms::install_beside_another_listener_on_loopback,
        platforms::pods_of_talos_and_calicos_operator_come_out_right,
        platforms::a_namespace_and_its_daemon_set_may_come_together,
        workloads::one_value_and_a_restart_move_them,
        workloads::a_client_that_knows_only_the_name_is_served_by_a_replica,
        workloads::they_go_on_without_replicas_and_without_enroll,
        workloads::a_deleted_service_comes_back_at_its_address,
        workloads::they_work_after_a_rollback,
        workloads::an_uninstall_keeps_budgets_and_leaves_nothing,
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs LEVEE_EARLIER_PROGRAM and LEVEE_EARLIER_CHART"]
async fn from_an_earlier_release_and_back() {
    let Some(cluster) = Cluster::start().await else { return };
    stages! { cluster:
        earlier_release::upgrading_and_rolling_back_disturb_no_agent,
    }
}
