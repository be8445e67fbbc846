//! What `enroll` publishes on a real apiserver, and what the commands do to a release there.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::release::{NAMESPACE, Release};
use crate::harness::{
    Client, ControlPlane, Options, Scratch, eventually,
    fixtures::named,
    pki::Ca,
    process::{free_address, output_of, run},
    proxy::command,
    until,
};

const ENROLL_NAME: &str = "enroll.kube-levee.invalid";

async fn published(release: &Release) -> Value {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/configmaps/kube-levee-relay");
    release.plane.admin().get(&path).await.json()["data"].take()
}

async fn client_of_enroll(release: &Release, address: SocketAddr) -> Client {
    eventually("enroll serves", async || {
        let ca = published(release).await["replica-ca.crt"].take();
        let enroll = Client::new(address, ca.as_str()?).server_name(ENROLL_NAME).http1();
        enroll.try_send("GET", "/livez", None).await.is_ok().then_some(enroll)
    })
    .await
}

fn apiservers_in(published: &Value) -> Value {
    let directory = published["endpoints.json"].as_str().unwrap();
    serde_json::from_str::<Value>(directory).unwrap()["apiservers"].take()
}

/// The file holds what that release wrote for a throwaway cluster.
#[tokio::test]
async fn the_secrets_and_config_maps_of_85d3825_are_used_as_they_are() {
    let stored: Value =
        serde_json::from_str(include_str!("../released/stored-85d3825.json")).unwrap();
    let stored = stored["items"].as_array().unwrap();
    let mut data = stored.iter().map(|object| &object["data"]);
    let own = data.find(|data| data["endpoints.json"].is_string()).unwrap();
    let values = "enroll.enabled=true,presets.flannel=true";
    let release = Release::install(Options::default(), values).await;
    let admin = release.plane.admin();
    admin.create("/api/v1/namespaces", named("kube-flannel")).await;
    let collection = |object: &Value| {
        let namespace = object["metadata"]["namespace"].as_str().unwrap();
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        format!("/api/v1/namespaces/{namespace}/{kind}s")
    };
    for object in stored {
        admin.create(&collection(object), object.clone()).await;
    }

    let (_enroll, address) = release.start_enroll(own["cluster-ca.crt"].as_str().unwrap()).await;
    // It serves only after a whole round, here with a certificate from the stored CA.
    let enroll = client_of_enroll(&release, address).await;
    until("nothing fails", async || enroll.get("/problems").await.json() == json!([])).await;
    for object in stored {
        let name = object["metadata"]["name"].as_str().unwrap();
        let now = admin.get(&format!("{}/{name}", collection(object))).await.json();
        for (key, value) in object["data"].as_object().unwrap() {
            if key == "endpoints.json" {
                // It may gain keys, which that release ignores.
                let parse = |text: &Value| serde_json::from_str::<Value>(text.as_str().unwrap());
                let directory = parse(&now["data"][key]).unwrap();
                for (key, value) in parse(value).unwrap().as_object().unwrap() {
                    assert_eq!(&directory[key], value);
                }
                continue;
            }
            // The replicas' certificate lasts a year, so it is due for renewal on some days.
            let may_change = name == "kube-levee-replica-tls" && key != "ca.crt";
            assert!(may_change || now["data"][key] == *value, "{name} {key}: {now}");
        }
    }
}

#[tokio::test]
async fn upstreams_that_cannot_be_reached_are_not_published() {
    let release = Release::install(Options::default(), "enroll.enabled=true").await;
    let right = release.plane.admin().url();
    release.set_upstream(&right).await;
    let (_enroll, address) = release.start_enroll(&release.plane.ca.pem()).await;
    let enroll = client_of_enroll(&release, address).await;
    assert_eq!(apiservers_in(&published(&release).await), json!([{ "url": right }]));

    let wrong = format!("https://{}", free_address());
    release.set_upstream(&wrong).await;
    until("it names the wrong one", async || enroll.get("/problems").await.text().contains(&wrong))
        .await;
    assert!(enroll.get("/metrics").await.text().contains("levee_enroll_failing 1"));
    assert_eq!(apiservers_in(&published(&release).await), json!([{ "url": right }]));

    release.set_upstream(&format!("{wrong},{right}")).await;
    until("one that answers is enough", async || {
        apiservers_in(&published(&release).await) == json!([{ "url": wrong }, { "url": right }])
    })
    .await;

    assert_eq!(enroll.get("/findings").await.status, 403);
    assert_eq!(enroll.token("a-guess").get("/findings").await.status, 403);
}

#[tokio::test]
async fn off_and_on_find_the_installation_and_can_be_repeated() {
    let release = Release::install(Options::default(), "enroll.enabled=true").await;
    let admin = release.plane.admin();
    let home = Scratch::new();
    let kubeconfig = admin.kubeconfig(&home, "admin");
    let levee = |arguments: &str| {
        let mut levee = command(&home);
        levee.env("KUBECONFIG", &kubeconfig).args(arguments.split(' '));
        levee
    };
    let switch = format!("/api/v1/namespaces/{NAMESPACE}/configmaps/kube-levee-off");
    for (arguments, status) in [("off", 200), ("off", 200), ("on", 404), ("on", 404)] {
        output_of(levee(arguments)).await;
        assert_eq!(admin.get(&switch).await.status, status);
    }
    let (passed, output) = run(levee("off -n default")).await;
    assert!(!passed && output.contains("found no such Deployment"), "{output}");

    let variable = format!("-n {NAMESPACE} set env deploy/kube-levee KUBE_LEVEE_OFF_SWITCH-");
    release.kubectl(&variable).await;
    let (passed, output) = run(levee("off")).await;
    assert!(!passed && output.contains("--replicas=0"), "{output}");
}

#[tokio::test]
async fn preflight_refuses_a_bad_config_and_upstreams_that_lead_nowhere() {
    let plane = ControlPlane::shared().await;
    let home = Scratch::new();
    let right = plane.admin().url();
    let wrong = format!("https://{}", free_address());
    plane.anonymous().token("unused").kubeconfig(&home, "ours");
    let stranger = Client::new(plane.address, &Ca::new("other").pem());
    stranger.token("unused").kubeconfig(&home, "stranger");
    let files = "tls-cert-file: later\ntls-private-key-file: later\nupstream-file: later";
    for (config, complaint) in [
        ("{}".into(), None),
        (format!("upstream: [{wrong}, {right}]\nkubeconfig: ours.kubeconfig"), None),
        (files.into(), None),
        ("rules: [{name: r, match: {verbs: [lsit]}, reject: true}]".into(), Some("lsit")),
        (
            format!("upstream: [{wrong}]\nkubeconfig: ours.kubeconfig"),
            Some("none of the upstreams"),
        ),
        (format!("upstream: [{right}]\nkubeconfig: stranger.kubeconfig"), Some("certificate")),
    ] {
        let mut preflight = command(&home);
        preflight.arg("preflight").env("KUBE_LEVEE_CONFIG", home.write("config.yaml", &config));
        let (passed, output) = run(preflight).await;
        assert_eq!(passed, complaint.is_none(), "{config}: {output}");
        assert!(output.contains(complaint.unwrap_or("valid")), "{config}: {output}");
    }
}
