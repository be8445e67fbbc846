//! `kube-levee off` and `kube-levee on`.

use anyhow::{Context, Result, bail};

use crate::{
    enroll::{Installation, REPLICA_SELECTOR, off_switch},
    upstream::{client, kubeconfig::Choice},
};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "It finds the chart's installation through your kubeconfig. No pod restarts."
)]
pub struct Args {
    #[command(flatten)]
    cluster: Choice,

    /// Where the replicas run [default: any namespace]
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,

    /// The name of their Deployment, if there are several
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
}

pub async fn off(args: Args) -> Result<()> {
    let installation = args.find().await?;
    off_switch::turn_off(&installation).await?;
    let Installation { namespace, name, .. } = installation;
    println!("{namespace}/{name} is switched off. Agents go to the apiservers within seconds.");
    Ok(())
}

pub async fn on(args: Args) -> Result<()> {
    let installation = args.find().await?;
    off_switch::turn_on(&installation).await?;
    let Installation { namespace, name, .. } = installation;
    println!("{namespace}/{name} is switched on. Agents return to it within a minute.");
    Ok(())
}

impl Args {
    async fn find(&self) -> Result<Installation> {
        let client = client::of_kubeconfig(&self.cluster).await?;
        let found = Installation::find_all(&client, self.namespace.as_deref()).await?;
        let mut found = found.context("you may not list Deployments there; try --namespace")?;
        found.retain(|one| self.name.as_ref().is_none_or(|name| one.name == *name));
        if found.len() > 1 {
            let names = found.iter().map(|one| format!("{}/{}", one.namespace, one.name));
            let names = Vec::from_iter(names).join(", ");
            bail!("there are several installations ({names}); choose with --namespace or --name");
        }
        found.pop().with_context(|| format!("found no such Deployment labelled {REPLICA_SELECTOR}"))
    }
}
