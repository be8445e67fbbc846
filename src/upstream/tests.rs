//! Endpoint health and forwarding against scripted apiservers, on a paused clock.

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Health::{self, Down, Unready, Up};
use crate::testing::{Asked, Cluster, Fault, Proxy, WIDGETS, millis, seconds, timed, until};

fn health(proxy: &Proxy) -> Vec<Health> {
    proxy.app.parts.endpoints.reports().iter().map(|endpoint| endpoint.state).collect()
}

#[tokio::test(start_paused = true)]
async fn a_killed_apiserver_is_left_at_once_and_used_again_within_a_second_of_its_return() {
    let cluster = Cluster::with_apiservers(2);
    let proxy = cluster.proxy("").await;
    let first = &cluster.apiservers[0];
    until("both are up", || health(&proxy) == [Up, Up]).await;
    first.kill();
    assert!(until("it is down", || health(&proxy) == [Down, Up]).await <= millis(110));
    for _ in 0..10 {
        assert_eq!(proxy.get("/version").await.status, 200);
    }
    sleep(seconds(60)).await;
    first.start();
    assert!(until("it is up", || health(&proxy) == [Up, Up]).await <= seconds(1));
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_that_fails_or_ignores_readyz_is_left() {
    for (fault, within) in [(Fault::Status(500), 5), (Fault::Silent, 15)] {
        let cluster = Cluster::with_apiservers(2);
        let proxy = cluster.proxy("--probe-interval 5s").await;
        let sick = &cluster.apiservers[0];
        sleep(millis(10)).await;
        sick.fail(Asked::Readyz, fault);
        assert!(until("it is down", || health(&proxy) == [Down, Up]).await <= seconds(within));
        join_all((0..10).map(|_| proxy.get("/version"))).await;
        assert_eq!(cluster.apiservers[1].count(Asked::Forwarded), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_that_is_starting_is_asked_nothing_but_readyz() {
    let cluster = Cluster::with_apiservers(1);
    let apiserver = &cluster.apiservers[0];
    apiserver.fail(Asked::Readyz, Fault::FailingCheck("poststarthook/rbac/bootstrap-roles"));
    let proxy = cluster.proxy("--warm nodes:json").await;
    sleep(seconds(30)).await;
    assert_eq!(proxy.get("/version").await.outcome(), (429, "unreachable"));
    assert_eq!([Asked::Discovery, Asked::Forwarded].map(|asked| apiserver.count(asked)), [0, 0]);
    apiserver.mend(Asked::Readyz);
    until("it is warm", || proxy.app.parts.mirrors.is_warm()).await;
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_that_is_not_ready_is_used_only_if_none_is() {
    let cluster = Cluster::with_apiservers(2);
    let (_, first, proxy) = cluster.clone().into_mirrored("", "[]").await;
    first.fail(Asked::Readyz, Fault::FailingCheck("etcd-override-0"));
    until("one is not ready", || health(&proxy) == [Unready, Up]).await;
    join_all((0..10).map(|_| proxy.get("/version"))).await;
    assert_eq!(first.count(Asked::Forwarded), 0);

    cluster.apiservers[1].fail(Asked::Readyz, Fault::FailingCheck("etcd-override-0"));
    sleep(seconds(300)).await;
    assert_eq!(health(&proxy), [Unready, Unready]);
    assert_eq!(proxy.as_user("new").create(WIDGETS, "b").await.status, 201);
    sleep(millis(10)).await;
    assert_eq!(proxy.get(&format!("{WIDGETS}?resourceVersion=0")).await.hit(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn bad_credentials_of_our_own_do_not_make_an_apiserver_down() {
    let cluster = Cluster::with_apiservers(1);
    cluster.apiservers[0].fail(Asked::Readyz, Fault::Status(401));
    assert_eq!(health(&cluster.proxy("").await), [Up]);
}

#[tokio::test(start_paused = true)]
async fn requests_go_to_the_apiserver_with_the_least_in_flight() {
    let cluster = Cluster::with_apiservers(2);
    let proxy = cluster.proxy("").await;
    until("both are up", || health(&proxy) == [Up, Up]).await;
    let mut watches = Vec::new();
    for _ in 0..20 {
        let path = "/api/v1/nodes?watch=1&unknown";
        watches.push(proxy.start(http::Method::GET, path, crate::http::Body::empty()).await);
    }
    assert!(cluster.apiservers.iter().all(|apiserver| apiserver.count(Asked::Forwarded) == 10));
}

#[tokio::test(start_paused = true)]
async fn a_pool_grows_past_the_stream_limit_and_shrinks_when_idle() {
    let cluster = Cluster::with_apiservers(1);
    let proxy = cluster.proxy("").await;
    let connections = || proxy.app.parts.endpoints.reports()[0].connections;
    proxy.get("/version").await;
    let idle = connections();
    cluster.apiservers[0].fail(Asked::Forwarded, Fault::Slow(seconds(1)));
    let (_, took) = timed(join_all((0..150).map(|_| proxy.get("/version")))).await;
    assert_eq!((took, connections()), (seconds(1), idle + 1));
    sleep(seconds(10)).await;
    assert_eq!(connections(), idle);
}

#[tokio::test(start_paused = true)]
async fn on_a_dead_link_a_read_is_told_to_retry_and_a_write_is_not() {
    let cluster = Cluster::with_apiservers(1);
    let proxy = cluster.proxy("--probe-interval 3s").await;
    proxy.get("/version").await;
    cluster.apiservers[0].freeze_connections();
    let both = async { tokio::join!(proxy.get("/version"), proxy.create(WIDGETS, "a")) };
    let ((read, write), took) = timed(both).await;
    assert_eq!([read.outcome(), write.outcome()], [(429, "unreachable"), (502, "interrupted")]);
    assert!(took <= seconds(6) && cluster.etcd.objects("widgets").is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_that_throttles_readyz_stays_up() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    apiserver.fail(Asked::Readyz, Fault::Status(429));
    sleep(seconds(30)).await;
    assert_eq!(proxy.get("/apis/a.test/v1/gadgets").await.outcome(), (200, "no-mirror"));
    assert_eq!(health(&proxy), [Up]);
}
