//! Container images, made from programs on this machine.

use std::{fs, path::Path, process::Command};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

use crate::harness::{Scratch, process::output_of, unique};

/// An archive for `ctr images import`, with each program in `/usr/local/bin` and its libraries.
pub async fn build(
    folder: &Scratch,
    name: &str,
    programs: &[&Path],
    entrypoint: &[&str],
) -> String {
    let work = unique("image");
    let config = |layer: &[u8]| {
        let hash = String::from_iter(
            digest(&SHA256, layer).as_ref().iter().map(|byte| format!("{byte:02x}")),
        );
        json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": { "Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{hash}")] },
        })
    };
    let manifest =
        json!([{ "RepoTags": [name], "Config": "config.json", "Layers": ["layer.tar"] }]);
    folder.write(&format!("{work}/manifest.json"), manifest.to_string());
    let shell = async |script: &str| {
        let mut shell = Command::new("sh");
        shell.current_dir(folder.path(&work)).args(["-ec", script, "sh"]).args(programs);
        output_of(shell).await
    };
    shell(
        r#"install -D -t root/usr/local/bin "$@"
           # Go programs need the loader, though ldd names it only for the others.
           for program in /bin/sh "$@"; do ldd "$program" || true; done | grep -o '/[^ ]*' | sort -u | xargs -r cp --parents -L -t root
           tar -cf layer.tar -C root . && rm -r root"#,
    )
    .await;
    let layer = fs::read(folder.path(&format!("{work}/layer.tar"))).unwrap();
    folder.write(&format!("{work}/config.json"), config(&layer).to_string());
    shell("tar -cf image.tar manifest.json config.json layer.tar && rm layer.tar").await;
    folder.path(&format!("{work}/image.tar"))
}
