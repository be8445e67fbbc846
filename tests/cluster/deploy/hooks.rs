//! When Helm runs the chart's Jobs, and what it leaves of them. The test ends their pods, as a kubelet would.

use serde_json::json;

use super::release::{NAMESPACE, Release};
use crate::harness::{
    Options, eventually,
    process::{output_of, run},
    programs::ROOT,
    until,
};

const KINDS: &str = "jobs,pods,deployments,daemonsets,services,configmaps,secrets,serviceaccounts,roles,rolebindings,\
                     clusterroles,clusterrolebindings,mutatingwebhookconfigurations,validatingadmissionpolicies,\
                     validatingadmissionpolicybindings,flowschemas,poddisruptionbudgets";

#[tokio::test(flavor = "multi_thread")]
async fn hooks_guard_the_release_and_leave_nothing_behind() {
    let release = Release::install(Options::default(), "enroll.enabled=true").await;
    let _controllers = release.start_controllers("job,garbagecollector");
    let upgrade = |values: &str| {
        format!("upgrade kube-levee {ROOT}/deploy/helm/kube-levee --reuse-values --set {values}")
    };
    let images = async || {
        let columns = "custom-columns=:.spec.template.spec.containers[0].image";
        release.kubectl(&format!("get deployments,daemonsets -n {NAMESPACE} -o {columns}")).await
    };

    assert!(!helm_with_job(&release, &upgrade("image.tag=typo"), "preflight", "Failed").await);
    assert!(!images().await.contains("typo"));
    assert!(helm_with_job(&release, &upgrade("image.tag=new"), "preflight", "Succeeded").await);
    assert_eq!(images().await.matches(":new").count(), 3);
    until_left(&release, "preflight", &[]).await;

    // Nothing ends a pod now, so these would time out if they ran a Job.
    output_of(release.helm(&upgrade("replicas=0 --timeout=20s"))).await;
    output_of(release.helm("rollback kube-levee --timeout=20s")).await;

    let job = ["job.batch/kube-levee-give-back", "pod/kube-levee-give-back-"];
    assert!(!helm_with_job(&release, "uninstall kube-levee", "give-back", "Failed").await);
    until_left(&release, "give-back", &job).await;
    output_of(release.helm("rollback kube-levee 5")).await;
    assert!(helm_with_job(&release, &upgrade("image.tag=newer"), "preflight", "Succeeded").await);

    let (uninstalled, output) = run(release.helm("uninstall kube-levee --timeout=5s")).await;
    assert!(!uninstalled, "{output}");
    until_left(&release, "give-back", &job).await;
    assert_eq!(images().await.matches(":newer").count(), 3);

    // The real Job would have deleted the relays. Helm itself never does.
    assert!(helm_with_job(&release, "uninstall kube-levee", "give-back", "Succeeded").await);
    until_left(&release, "kube-levee", &["daemonset.apps/kube-levee-relay"]).await;
}

/// Runs Helm, and ends the pod of the Job that it starts in `phase`. Returns whether Helm succeeded.
async fn helm_with_job(release: &Release, arguments: &str, job: &str, phase: &str) -> bool {
    let admin = release.plane.admin();
    let pods = format!("/api/v1/namespaces/{NAMESPACE}/pods");
    let names = async || {
        let list = admin.get(&format!("{pods}?labelSelector=job-name%3Dkube-levee-{job}")).await;
        let list = list.json();
        let items = list["items"].as_array().unwrap().iter();
        Vec::from_iter(items.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()))
    };
    let earlier = names().await;
    let end_pod = async {
        let name = eventually("the Job has a pod", async || {
            names().await.into_iter().find(|name| !earlier.contains(name))
        })
        .await;
        admin
            .patch(&format!("{pods}/{name}/status"), json!({ "status": { "phase": phase } }))
            .await;
    };
    let ((succeeded, output), ()) = tokio::join!(run(release.helm(arguments)), end_pod);
    println!("helm {arguments}: {output}");
    succeeded
}

/// Waits until the objects that have `word` in their names are those that start with `expected`.
async fn until_left(release: &Release, word: &str, expected: &[&str]) {
    until(&format!("of {word}, only {expected:?} is left"), async || {
        let all = release.kubectl(&format!("get {KINDS} --all-namespaces -o name")).await;
        let left = Vec::from_iter(all.lines().filter(|name| name.contains(word)));
        left.len() == expected.len()
            && left.iter().zip(expected).all(|(name, start)| name.starts_with(start))
    })
    .await;
}
